from kit.evaluation.rows import inputs_of as inputs_of  # MOVED
