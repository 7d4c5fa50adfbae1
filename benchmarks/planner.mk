# make bench-planner PLANNER="scaling | split_k | reduction | overhead | simulation"
PLANNER ?= scaling

.PHONY: bench-planner
bench-planner: bench-packages build
	@cmake -B build -S . --log-level=WARNING -DWOQ_BUILD_BENCHMARKS=ON
	cmake --build build -j $(JOBS) --target woq_planner_shim
	$(PYTHON) benchmarks/planner/measure.py $(PLANNER)
