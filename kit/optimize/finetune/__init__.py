"""Training the models of a graph's call sites."""

from kit.optimize.finetune.optimizer import Finetune as Finetune
