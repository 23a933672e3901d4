"""The parts of pretrain_llama.py: settings, the model, the loop, checkpoints and reports."""
