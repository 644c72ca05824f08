"""The search's settings in the form that kernels take, and the settings for serious play."""

from typing import Any, Protocol

import numpy as np
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from kifumill_core.config.play import SearchSettings
from kifumill_core.jit.records import Bool, Float64, Int64, record_dtype


class SettingsRecord(Protocol):
    """`gumbel` stands for `algorithm`. The rest are the `SearchSettings` of the same names."""

    gumbel: Bool
    considered_moves: Int64
    q_visit_offset: Float64
    q_scale: Float64
    q_rescale: Bool
    q_span_floor: Float64
    gumbel_noise: Float64
    fpu_reduction: Float64
    dirichlet_alpha: Float64
    dirichlet_weight: Float64
    sampled_plies: Int64
    sampling_temperature: Float64
    sampling_cutoff: Float64
    close_call_ratio: Float64
    policy_temperature: Float64
    reuse_tree: Bool
    early_stop: Bool
    leaf_mate_plies: Int64
    root_mate_plies: Int64
    dfpn_nodes: Int64
    dfpn_plies: Int64


def one_record(fields: type, values: dict[str, Any]) -> NDArray[Any]:
    """An array of one record, whose fields take the values of the same names."""
    dtype = record_dtype(fields)
    return np.array([tuple(values[name] for name in dtype.names or ())], dtype)


def settings_record(search: SearchSettings) -> NDArray[Any]:
    """An array of one `SettingsRecord`."""
    return one_record(SettingsRecord, asdict(search) | {"gumbel": search.algorithm == "gumbel"})


def exploration_table(search: SearchSettings) -> NDArray[np.float32]:
    """PUCT's c(N) x sqrt(N), for each number of visits N that a node can have."""
    visits = np.arange(search.simulations + 2)
    growth = np.log((1 + visits + search.c_base) / search.c_base)
    return ((search.c_init + growth) * np.sqrt(visits)).astype(np.float32)


def at_full_strength(search: SearchSettings) -> SearchSettings:
    """Without what self-play does for variety or thrift."""
    return replace(
        search,
        gumbel_noise=0.0,
        dirichlet_weight=0.0,
        sampled_plies=0,
        close_call_ratio=1.0,
        full_search_share=1.0,
    )
