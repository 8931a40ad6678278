"""What only the CUDA kernel set has to show: that routing costs the same for any features."""

import ctypes
import functools

import numpy as np
import tensorflow as tf
from support.kernels import cuda_host
from support.marks import runs_on

import keras_sharded_emb as kse
from keras_sharded_emb.format.specs.partition import Partition
from keras_sharded_emb.kernels.cuda import build, loading
from keras_sharded_emb.kernels.interface import Bags, RequestSpec
from keras_sharded_emb.kernels.native.kernels import NativeKernels
from keras_sharded_emb.kernels.portable.kernels import PortableKernels

RANKS = 3
BAGS = 8
KINDS = [("mod", 6), ("div", 1000), ("hash", 0), ("mod", 2**40), ("div", 2**33)]


def draw_features(count):
    """Returns bags and their specs. Any 40 in a row have every mix of the options."""
    generator = np.random.default_rng(kse.rank())
    features = []
    specs = []
    for number in range(count):
        kind, rows = KINDS[number % len(KINDS)]
        may_merge, has_splits, has_weights = (not number >> bit & 1 for bit in range(3))
        lengths = generator.integers(0, 9, BAGS) if has_splits else np.ones(BAGS, np.int64)
        choices = generator.integers(0, rows, 30) if rows else generator.integers(-9, 9, 30) << 59
        ids = generator.choice(choices, lengths.sum())
        splits = tf.constant(np.append(0, np.cumsum(lengths))) if has_splits else None
        weights = tf.constant(generator.normal(size=len(ids)), tf.float32) if has_weights else None
        features.append(Bags(tf.constant(ids), splits, weights))
        partition = Partition(kind, rows, 1 + number % 7, RANKS, number % RANKS)
        specs.append(RequestSpec(partition, may_merge, has_splits, has_weights))
    return features, specs


def route(kernels, specs, features):
    limits = [spec.partition.rows for spec in specs]
    bad_id = kernels.find_bad_id([bags.ids for bags in features], limits)
    return kernels.route(features, specs, bad_id)


def assert_same(found, expected):
    for own, other in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        np.testing.assert_array_equal(own, other, strict=True)


@runs_on("cuda")
def case_messages_are_those_of_the_other_kernel_sets():
    features, specs = draw_features(40)
    kernels = loading.open_kernels()
    routes = route(kernels, specs, features)
    requests = kernels.read_requests(routes.messages, specs)
    for others in (NativeKernels(), PortableKernels()):
        expected = route(others, specs, features)
        assert_same(routes._replace(answers=None), expected._replace(answers=None))
        assert_same(requests, others.read_requests(expected.messages, specs))


@runs_on("cuda")
def case_routing_takes_the_same_launches_for_1_feature_and_for_200():
    kernels = loading.open_kernels()
    launches = ctypes.CDLL(str(build.host_library_path(cuda_host.FLAGS))).kse_host_launches
    launches.restype = ctypes.c_int64
    for count in (1, 200):
        features, specs = draw_features(count)
        step = tf.function(functools.partial(route, kernels, specs), autograph=False)
        traced = step.get_concrete_function(features)
        # An Identity only marks a result of the trace, and launches nothing.
        kinds = [op.type for op in traced.graph.get_operations()]
        working = [kind for kind in kinds if kind not in ("Placeholder", "Const", "Identity")]
        assert working == ["KseCudaFindBadId", "KseCudaRoute"]
        before = launches()
        routes = traced(features)
        assert launches() - before == 6 + 17
        assert_same(routes.messages, route(NativeKernels(), specs, features).messages)
        before = launches()
        kernels.read_requests(routes.messages, specs)
        assert launches() - before == 2
