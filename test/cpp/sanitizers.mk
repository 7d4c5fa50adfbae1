# The C++ tests in other builds, and for longer. See docs/testing.md.
.PHONY: test-asan test-tsan test-clang test-fuzz test-million
test-full:: test-asan test-tsan test-clang test-fuzz test-million

SYSTEM_PACKAGES += $(call for_goals,test-full test-tsan test-clang test-fuzz,\
  clang libclang-rt-dev libomp-dev)

# $(call cpp_build,NAME,COMPILER,FLAGS,TARGETS,CMAKE OPTIONS) builds in build-NAME.
define cpp_build
	@cmake -S . -B build-$1 -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(PYTHON) $5 \
	  -DWOQ_BUILD_TESTS=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_COMPILER=$2 -DCMAKE_CXX_FLAGS='$3'
	cmake --build build-$1 -j $(JOBS) --target $4
endef

# $(call cpp_tests,NAME,COMPILER,FLAGS,TESTS TO LEAVE OUT)
define cpp_tests
	$(call cpp_build,$1,$2,$3,conformance woq_tests model_conformance)
	OMP_WAIT_POLICY=passive build-$1/test/cpp/conformance
	OMP_WAIT_POLICY=passive build-$1/test/cpp/model/model_conformance --cases 3000 --size 100000
	OMP_WAIT_POLICY=passive build-$1/test/cpp/woq_tests --gtest_brief=1 --gtest_filter='-$4'
endef

# A sanitizer's allocator cannot be starved, and its shadow of gigabytes is slow.
UNSANITIZABLE := Memory.*:LargeShapes.TheLastColumn*
ASAN_FLAGS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all

test-asan: test-packages
	$(call cpp_tests,asan,$(CXX),$(ASAN_FLAGS),$(UNSANITIZABLE))

# Only LLVM's OpenMP tells the sanitizer about its barriers. Debian's oneDNN uses GNU's.
test-tsan: export TSAN_OPTIONS := halt_on_error=1 ignore_noninstrumented_modules=1
test-tsan: test-packages
	$(call cpp_tests,tsan,clang++,-O1 -g1 -fsanitize=thread,$(UNSANITIZABLE):OneDnn.*:*Forked*)

# LLVM 14's OpenMP leaks in any program whose teams change size. test-asan looks for our leaks.
test-clang: export ASAN_OPTIONS := detect_leaks=0
test-clang: test-packages
	$(call cpp_build,clang,clang++,-O2 -Werror,all,-DWOQ_BUILD_TORCH=ON -DWOQ_BUILD_BENCHMARKS=ON)
	$(call cpp_tests,clang,clang++,-O2 -Werror,)

# The parsers come before any choice of engine, so the portable one will do.
FUZZ_FLAGS := $(ASAN_FLAGS) -fsanitize=fuzzer-no-link
FUZZ_SECONDS ?= 120
test-fuzz: test-packages
	$(call cpp_build,fuzz,clang++,$(FUZZ_FLAGS),fuzz,-DWOQ_LAST_ISA=portable)
	@mkdir -p build-fuzz/corpus
	OMP_WAIT_POLICY=passive build-fuzz/test/cpp/fuzz -max_total_time=$(FUZZ_SECONDS) -verbosity=0 \
	  -max_len=8192 -print_final_stats=1 -artifact_prefix=build-fuzz/ build-fuzz/corpus test/cpp/golden

test-million: test-build
	OMP_WAIT_POLICY=passive build/test/cpp/conformance --cases 1000000 --size 30000 --seed 2
