from kit.evaluation.graph_run import check_inputs as check_inputs  # MOVED
