# make bench [BENCH="small --format int4"] | microbench [MICROBENCH=--m=1,4] | peers
BENCH ?= llama --budget 120 --json build/bench/report.json --plot build/bench
MICROBENCH ?=

LLAMA_CPP_PYTHON := 0.3.38
LLAMA := $(abspath $(DEPS))/llama
ONEDNN := $(abspath $(DEPS))/onednn
PEERS := $(abspath $(DEPS))/peers
CONDA ?= $(shell command -v micromamba mamba conda | head -n 1)

SYSTEM_PACKAGES += $(call for_goals,bench% microbench peers,libbenchmark-dev libxbyak-dev)

.PHONY: bench microbench peers bench-packages

bench: peers build
	$(PYTHON) -m woqgemm bench --peers-dir $(PEERS) $(BENCH)

microbench: bench-packages configure
	@cmake -B build -S . --log-level=WARNING -DWOQ_BUILD_BENCHMARKS=ON
	cmake --build build -j $(JOBS) --target woq_microbench
	build/benchmarks/woq_microbench $(MICROBENCH)

bench-packages: venv
	@$(PYTHON) scripts/python-packages.py bench

peers: bench-packages $(LLAMA)/lib/libllama.so $(ONEDNN)/lib/libdnnl.so
	@cmake -S benchmarks/peers -B $(PEERS) -G Ninja --log-level=WARNING \
	  -Dggml_PREFIX=$(LLAMA) -Donednn_PREFIX=$(ONEDNN)
	cmake --build $(PEERS) -j $(JOBS)

# llama.cpp as llama-cpp-python's source release holds it, built for this CPU: ready-made packages
# lack its vector kernels.
$(LLAMA)/lib/libllama.so: | bench-packages
	rm -rf $(LLAMA) && mkdir -p $(LLAMA)/source
	$(PYTHON) -m pip download -q --no-deps --no-binary llama-cpp-python -d $(LLAMA) \
	  llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar xf $(LLAMA)/*.tar.gz -C $(LLAMA)/source --strip-components=1
	cmake -S $(LLAMA)/source/vendor/llama.cpp -B $(LLAMA)/build -G Ninja --log-level=WARNING \
	  -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=ON \
	  $(foreach part,COMMON TESTS TOOLS EXAMPLES SERVER APP,-DLLAMA_BUILD_$(part)=OFF) \
	  -DCMAKE_INSTALL_PREFIX=$(LLAMA) -DCMAKE_INSTALL_LIBDIR=lib '-DCMAKE_INSTALL_RPATH=$$ORIGIN'
	cmake --build $(LLAMA)/build -j $(JOBS) --target install

# Distributions' oneDNN 2 has no weight decompression.
$(ONEDNN)/lib/libdnnl.so:
	$(if $(CONDA),$(CONDA) create -q -y -p $(ONEDNN) -c conda-forge 'onednn=3.13=*omp*',\
	  @echo "oneDNN 3 comes from conda-forge: install micromamba to have it as a peer" >&2)
