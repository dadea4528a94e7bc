"""A stand-in for the few CUDA driver calls that make a context."""

import os

current = []


def cuInit(flags):
    return (0,)


def cuDeviceGet(index):
    return (0, index) if index < len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) else (101, None)


def cuDevicePrimaryCtxRetain(device):
    return 0, device


def cuCtxSetCurrent(context):
    current[:] = [context]
    return (0,)
