"""The kinds of program that conform tests. `base.Family` is what each must answer, and `registry` lists them."""
