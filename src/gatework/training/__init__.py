"""One trainer for every task. It depends on no task."""

# ruff: noqa: F401

from gatework.training.bptt import BPTTBatches, detach_state
from gatework.training.callbacks import EpochMetrics, LossOutput, Progress, ProgressCallback, TrainingHistory
from gatework.training.checkpoint_manager import CheckpointManager, OutputOptions
from gatework.training.config import TrainerConfig
from gatework.training.device import copy_to_device, limit_threads, resolve_device
from gatework.training.grad_clipping import clip_global_norm
from gatework.training.lr_schedules import Schedule, make_linear_warmup_decay, make_step_decay
from gatework.training.memory import build_on_meta_device, check_available_memory, estimate_training_bytes
from gatework.training.optimizers import SGD, AdamW, Optimizer
from gatework.training.rng import fork_seeded_rng
from gatework.training.signature import RunSignature
from gatework.training.trainer import TrainingError, train
