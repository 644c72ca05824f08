"""How games are searched and played. Workers take these sections from their trainer."""

from typing import Annotated, Literal

from kifumill_core.config.section import Section, doc

MatePlies = Literal[0, 1, 3, 5]
LONGEST_GAME = 2048


class SearchSettings(Section, frozen=True, kw_only=True):
    """[search]: how one move is chosen."""

    algorithm: Annotated[
        Literal["gumbel", "puct"], doc("Gumbel needs far fewer simulations than PUCT.")
    ] = "gumbel"
    simulations: Annotated[int, doc("Simulations a move.", ge=1, le=100_000)] = 32
    full_search_share: Annotated[
        float, doc("Share of moves that get `simulations` and are trained on.", gt=0, le=1)
    ] = 1.0
    fast_simulations: Annotated[
        int, doc("Simulations for the other moves, if fewer.", ge=1, le=100_000)
    ] = 8
    considered_moves: Annotated[
        int, doc("Gumbel: root moves that enter sequential halving.", ge=1, le=593)
    ] = 8
    q_visit_offset: Annotated[
        float, doc("Gumbel: Q is weighted by this plus the largest visit count.", ge=0, le=1e4)
    ] = 50.0
    q_scale: Annotated[
        float, doc("Gumbel: scale of Q. mctx has 0.1 with rescaling, the paper 1.", gt=0, le=100)
    ] = 0.3
    q_rescale: Annotated[bool, doc("Gumbel: stretch each node's Q values to span 0 to 1.")] = True
    q_span_floor: Annotated[
        float, doc("Gumbel: a narrower span of Q is stretched no more than this.", ge=0, le=1)
    ] = 0.15
    gumbel_noise: Annotated[
        float, doc("Gumbel: scale of the root noise. 0 always plays the same move.", ge=0, le=100)
    ] = 1.0
    c_init: Annotated[float, doc("PUCT: exploration constant.", gt=0, le=100)] = 1.25
    c_base: Annotated[float, doc("PUCT: visits over which exploration grows.", ge=1)] = 19652.0
    fpu_reduction: Annotated[
        float, doc("PUCT: most that an unvisited move's Q lies below its node's.", ge=0, le=1)
    ] = 0.2
    dirichlet_alpha: Annotated[float, doc("PUCT: shape of the root noise.", ge=0.01, le=100)] = 0.15
    dirichlet_weight: Annotated[float, doc("PUCT: share of the root noise.", ge=0, le=1)] = 0.25
    sampled_plies: Annotated[
        int, doc("PUCT: first plies whose move is drawn by visit count.", ge=0, le=10_000)
    ] = 30
    sampling_temperature: Annotated[
        float, doc("PUCT: that draw weighs a move by visits^(1 / this).", ge=0.05, le=100)
    ] = 1.0
    sampling_cutoff: Annotated[
        float,
        doc("PUCT: most that a drawn move's Q lies below the most visited one's.", ge=0, le=1),
    ] = 1.0
    close_call_ratio: Annotated[
        float,
        doc(
            "PUCT: later, draw between the top two if their visits are nearer than this.",
            ge=1,
            le=100,
        ),
    ] = 1.0
    reuse_tree: Annotated[
        bool, doc("PUCT: keep the tree under the move. Its visits count as simulations.")
    ] = False
    early_stop: Annotated[
        bool,
        doc("PUCT: stop once no other move could get the most visits."),
    ] = False
    policy_temperature: Annotated[
        float, doc("The network's logits are divided by this, at every node.", ge=0.1, le=10)
    ] = 1.0
    leaf_mate_plies: Annotated[MatePlies, doc("Depth of the mate search at each leaf.")] = 3
    root_mate_plies: Annotated[
        MatePlies, doc("Depth of the mate search before each move, if deeper than the leaves'.")
    ] = 5
    dfpn_nodes: Annotated[
        int, doc("Most nodes for df-pn's mate search before each move. 0: none.", ge=0, le=10**7)
    ] = 300
    dfpn_plies: Annotated[int, doc("The longest mate that df-pn looks for.", ge=1, le=255)] = 31


class SelfPlaySettings(Section, frozen=True, kw_only=True):
    """[selfplay]: how a game starts and ends, and what it records."""

    max_plies: Annotated[
        int, doc("A game is drawn after this many plies, its opening's too.", ge=1, le=LONGEST_GAME)
    ] = 320
    limit_from_root: Annotated[
        bool, doc("Count `max_plies` from the end of the opening's moves.")
    ] = False
    openings: Annotated[
        str, doc("A file of start positions, relative to the config. Empty: the usual start.")
    ] = ""
    opening_order: Annotated[
        Literal["random", "once", "likely"],
        doc("Draw start positions at random, use each once, or draw a .db book's likely lines."),
    ] = "random"
    uniform_plies: Annotated[
        int,
        doc("With no `openings`, a game opens with up to this many uniform moves.", ge=0, le=100),
    ] = 0
    random_plies: Annotated[
        int,
        doc("After its opening, up to this many are drawn from the bare policy.", ge=0, le=100),
    ] = 6
    false_resignations: Annotated[
        float, doc("The share of resignations that may be wrong. 0: never resign.", ge=0, le=0.5)
    ] = 0.04
    played_out_share: Annotated[
        float, doc("Share of games without resignation, which tune its threshold.", gt=0, le=1)
    ] = 0.2
    policy_tail: Annotated[
        float, doc("Most probability that cutting a policy target's tail may lose.", ge=0, le=0.5)
    ] = 0.005
    opponent: Annotated[
        str, doc("`usi:COMMAND` or a rung of the ladder, or several parted by `;`.")
    ] = ""
    opponent_share: Annotated[
        float, doc("Share of games against `opponent`, if it keeps up.", ge=0, le=1)
    ] = 0.1
    opponent_side: Annotated[
        Literal["random", "black", "white"],
        doc("The opponent's colour."),
    ] = "random"
    opponent_go: Annotated[
        str, doc("A `usi:` opponent's limit, as in `nodes 1000`. Empty: a second a move.")
    ] = ""
    opponent_options: Annotated[
        str, doc("A `usi:` opponent's options, as in `Threads=1; USI_Hash=64`.")
    ] = ""

    def last_ply(self, opening_moves: int) -> int:
        """The length at which a game is drawn, if its opening has so many moves."""
        return min(LONGEST_GAME, self.max_plies + (opening_moves if self.limit_from_root else 0))

    @property
    def longest_game(self) -> int:
        """The most plies that any game can have. An opening must have fewer."""
        return self.last_ply(LONGEST_GAME)
