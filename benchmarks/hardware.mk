# Checks and times every engine that this CPU has. See docs/engines.md.
HARDWARE ?=

.PHONY: hardware-report
hardware-report: test-build bench-packages
	$(PYTHON) benchmarks/hardware_report.py --peers-dir $(abspath $(DEPS))/peers $(HARDWARE)
