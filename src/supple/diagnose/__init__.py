"""Why a task is not learned: probes of an environment, and findings from replay and the metrics."""
