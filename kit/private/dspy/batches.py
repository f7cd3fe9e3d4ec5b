import functools  # MOVED

from kit.private.dspy import predictors

Work, wrap_batches = predictors.Work, functools.cache(predictors.wrap_batches)
