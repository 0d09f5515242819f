"""What a worker records as a collector's state: OK, or a sentence that says what is missing and why.

These are the ones that the export must recognise. Spools store the texts, so they cannot change.
`gpu_reasons` has those of the GPU collector.
"""

OK = "ok"
NO_PYTHON = "it ran no Python code during the capture, or none in time to start this"

OPS_NO_TORCH = "torch is not imported"
OPS_NOT_STARTED = "its main thread ran no torch work at which the profiler could start"
OPS_IS_HELPER = "it is not a process that runs operators"
# A process in one of these states lost nothing. The most informative comes first.
OPS_NOTHING_TO_RECORD = (OPS_NOT_STARTED, OPS_NO_TORCH, OPS_IS_HELPER)
