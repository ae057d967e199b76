"""`Hooks.trial`: stock against quantized steps on the live job."""

from fp8comm.parallel.trial.steps import DEFAULT_STEPS, Trial, check_steps
