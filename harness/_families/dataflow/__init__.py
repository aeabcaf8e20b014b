"""The family of long programs: many collectives with steps between them, compiled under chosen passes."""
