"""Steps during the backward pass.

A gradient takes one way: its hook in `backward_pass`, a reducer that returns it among others that are ready (`buckets`,
or `ddp_reducer` under DDP), `clipping`, and the optimizer's step. `handle` ties that to the optimizer's own hooks.
"""
