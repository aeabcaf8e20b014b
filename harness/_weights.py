"""Every number that steers the search, with its reason. None names an operation, a trait or a fault."""

# Drawing. An option leaves its default with its own chance times the density of the case.

ORDINARY = 0.5  # an option that everyday programs use: even odds, since nothing says which side has the faults
RARE = 0.15  # one that few use, or that keeps the rest of a case from being tested
LINKED = 1.0  # an operand from an earlier call: calls that share no tensor are only two programs in a row
DENSITIES = (0.3, 0.5, 0.9)  # sparse cases get past loud faults, and dense ones find interactions
LARGE = 0.02  # a large block, which costs as much as thirty small ones
DEGENERATE = 0.07  # an empty block, and a 0-d one: most options do not apply to them
OTHER_DTYPE = 0.7  # not float32, which gets more than its share since it is the one that takes every option
REPEATED = 0.5  # an earlier call is a twin of the next: compilers merge and reorder calls that look alike
AIM = 0.7  # a value that a mode still lacks. Not always, since one such value can rule out another

# Choosing what to compile. A trait that has not run in the mode is worth its option's chance, so plain ones go first.

PAIR = 0.0005  # a new pair of traits: the hundred pairs of a long case are together worth less than one rare trait
DOOMED = 0.1  # of its worth, for a case that will probably stop at a refusal or a known fault
ATTEMPTS = 3  # compiles that may fail to cover a trait before no more cases are aimed at it
AIMED_AT = 12  # the most worthy traits that are lacking, and their equals: about as many as one case has
FOCUS = 4  # of those, for an item with only a compile or two in a mode, so that the items try different things
OTHERS_PART = 0.5  # of its worth, for a trait that the item at another world size is to cover
INVALID_EVERY = 3  # under a budget, one cheap compile in so many is of an invalid call, until each kind has had one
FURTHER_CALL = 0.5  # of the cost of compiling one call, for each other call in the program: as measured in aot_eager
CANDIDATES = 120  # kept to choose from: scoring more would take as long as an eager case

# Reusing a graph that passed. Another case through it costs a hundredth of the compile or less.

MORE_DATA = 2  # through a static graph, where only the values can differ
MORE_SHAPES = {"quick": 8, "traced": 32, "inductor": 64}  # only Inductor has loops, whose tails depend on the size

# A run without a budget, by kind of mode.

QUICK_TOTAL = {"eager": 2800, "traced": 160, "inductor": 14}  # cases: about a minute of each kind on 2 cores
QUICK_MOST = {"eager": 160, "traced": 30, "inductor": 8}  # for one item: by then it has run most of its traits
UNTRACED = {"eager": 0.8, "traced": 0.06, "inductor": 0.04}  # of a traced item's cases: it runs eager code anyway

# A run with a budget.

TRACED_TIME = 5.0  # a traced item's time, as a multiple of another's: it has three modes to cover, two of them slow
# Shares of the measured time, by whether Dynamo traces the operation. Most compiled faults show in tracing.
TIME = {
    "traced": {"eager": 0.16, "traced": 0.48, "inductor": 0.36},
    "untraced": {"eager": 0.8, "traced": 0.15, "inductor": 0.05},
    "long": {"eager": 0.02, "traced": 0.04, "inductor": 0.94},
    "pooled": {"eager": 0.8, "traced": 0.11, "inductor": 0.09},
}
VARIANT_TIME = 0.25  # of plain Inductor's, for a mode that changes one of its settings
SCREENING = 100  # eager cases before an item's first compile: they find the loud faults, which compiles then avoid
LEAST_CHEAP_GRAPHS = 5  # for a traced item, before Inductor's first: together they cost less than that
OVERDRAFT = 1.25  # of an item's time, for those first compiles. If all take it, the last item is left half its share
LEAST_OF_MEAN = 0.7  # of the earlier world sizes' cases, which a later one gets even if that takes longer
TRIAGE_RESERVE = 0.3  # the most of an item's time that is kept back for the triage of later ones
LIMIT_RESERVE = 0.25  # of a limit, kept back evenly for the items still to come, so that none is left out whole
REFUSAL_SURVEY = 0.25  # the most of a run that learning a backend's refusals may take

# Long programs: drawing.

LENGTHS = (16, 2, 10, 14, 18, 20, 22)  # calls, after which no motif is begun. A third of a compile is a fixed cost
SHORT_LENGTHS = (4, 2, 6)  # with dynamic sizes, or a pass that wants them: each call is several times as slow
DYNAMIC = 0.1  # sizes, for which passes have few paths of their own
CALL_DENSITIES = (0.15, 0.3, 0.5)  # low, since one refused call stops all the others
UNLIKE = 0.4  # a member of a run differs from the first: enough are left to fill a bucket
UNLIKE_DENSITY = 1.0  # of the options of such a member, and of a call that is in no run
MOTIF_DTYPE = 0.35  # a motif draws its dtype. Passes look across the whole graph, so they then meet several
RANKS_DIFFER = 0.2  # a graph may differ by rank. Drawn for each part alone, nearly every long one would
EARLIER_VALUE = 0.35  # as an operand. Calls that depend on each other cannot be bucketed or reordered
RECENT = 8  # values from which one is taken, so that graphs have both depth and fan-out
OTHER_USE = 0.08  # a result is dropped, or one that has users is returned too
TRAINING = 0.15  # a backward pass, which more than doubles the compile. Passes that need one bring more
LEAF = 0.7  # an input of such a graph needs a gradient
CHECKPOINTED = 0.3  # a motif of such a graph
PASSES_AIMED_AT = 3  # by one graph, each with a motif that provokes it
FURTHER_PASS = 0.08  # each other pass: about one more in every graph
DEFAULT_OFF = 0.03  # each pass that is on by default
COSTLY_ON = 0.2  # one of those stays on, if it is slow and moves no collective
UNDISTURBED = 0.7  # the motif of a pass that takes only an exact pattern. The rest are the near misses that fool it

# Long programs: choosing.

PASSES_WANTED = 5  # those in most need, from which a graph's are taken
LEAST_FIRINGS = 10  # graphs that a pass is to change, under a budget, before the passes share the time
TRIES_PER_FIRING = 4  # past which a pass is no longer favoured
LEAST_LONG_CANDIDATES = 5  # to choose from. Drawing one takes a twentieth of its compile
MAY_FAIL = 0.25  # that a known fault spoils a graph that it covers, until the run has counted how often it does
FULL_LENGTH = 16  # calls. A graph that is much shorter is worth half as much: it meets fewer faults for nearly the cost
QUICK_LONG = {"eager": 20, "traced": 1, "inductor": 20}  # graphs without a budget: about two for each optional pass
LONG_TIME = 40.0  # under a budget, as a multiple of an untraced operation's: about a quarter of a whole run
LONG_FALL = 4  # a world size's part of that falls with this power of it
LONE_RANK_AS = 6  # one rank gets as much as this many: no data crosses between ranks

# DTensor: drawing.

DTENSOR_DTYPE = 0.35  # any dtype, and else float32. Few rules look at it, and a coarse one hides small errors
REPLICATED = 0.15  # on a dimension of the mesh: with nothing else, no rule has a choice to make
PARTIAL = 0.3  # likewise. Most rules reduce it first, and then it is a replica
UNTRIED = 0.9  # an operation's first operand lies in a way that it has not yet, while there is one
DIMENSIONS_TRIED = 3  # that are sharded in that way. Later ones are left to chance
PLACED_ALIKE = 0.5  # a later operand lies as the first
RESIZED = 0.5  # lengths near the number of ranks, in place of the sample's
OTHER_FORM = 0.3  # in place, and half as often with `out=`
CHAINED = 0.25  # the first operand is the result of earlier calls

# DTensor: choosing.

OPERATIONS_WANTED = 10  # those in most need, from which a batch of cases is drawn
BENEFIT_OF_DOUBT = 0.5  # the gain that an operation starts with: half a case in which all is new
MOVING = 5  # times the share of another, for one that redistributes: it has pairs of placements, there and back
USUAL_SECONDS = 0.06  # under a budget, a case that takes longer counts as several
POOLS = 4  # items at each world size, for jobs and shards to divide
QUICK_POOLED = {"eager": 1200, "traced": 16, "inductor": 2}  # cases in a run without a budget
POOLED_TIME = 0.12  # of an untraced collective's time, for each operation: together about a fifth of a whole run
MESH_RANKS = 4  # enough for a mesh of two dimensions. Larger world sizes get less, as for long programs

TRAINING_TIME = 0.15  # of a budget, for the Llama's plans
LEAST_TRAINING_SECONDS = 60  # about one plan's; with less the nightly profile leaves them out
