"""Megatron's names: `args`, Megatron-Bridge's model config, and megatron-core's tensors.

Start at `dialect` for weights, `adapter` for LoRA, or `resuming` for a run that goes on. The other
modules here name the tensors and divide them among ranks. The folders hold the rest:

    blocks/     the settings and tensor names of each kind of block
    settings/   the settings of the whole model, in `args` and in the model config
    source/     which model a saved run computed, where its settings alone do not say
    bridge/     how to describe, read and write a class that only Megatron-Bridge has
    providers/  those classes, by family
    launch/     the command or call that loads an output, and the releases that it is right for
"""
