# The C++ tests in other builds, and for longer. See docs/testing.md.
.PHONY: test-asan test-tsan test-clang test-million clang-packages
test-full:: test-asan test-tsan test-clang test-million

clang-packages:
	@scripts/system-packages.sh clang libclang-rt-dev libomp-dev

# $(call cpp_tests,NAME,COMPILER,FLAGS,TESTS TO LEAVE OUT) builds in build-NAME and runs there.
define cpp_tests
	@cmake -S . -B build-$1 -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(PYTHON) \
	  -DWOQ_BUILD_TESTS=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_COMPILER=$2 -DCMAKE_CXX_FLAGS='$3'
	cmake --build build-$1 -j $(JOBS) --target conformance woq_tests
	OMP_WAIT_POLICY=passive build-$1/test/cpp/conformance
	OMP_WAIT_POLICY=passive build-$1/test/cpp/woq_tests --gtest_brief=1 --gtest_filter='-$4'
endef

# A sanitizer's allocator cannot be starved, and its shadow of gigabytes is slow.
UNSANITIZABLE := Memory.*:LargeShapes.TheLastColumn*
ASAN_FLAGS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all

test-asan: test-packages
	$(call cpp_tests,asan,$(CXX),$(ASAN_FLAGS),$(UNSANITIZABLE))

# Only LLVM's OpenMP tells the sanitizer about its barriers. Debian's oneDNN uses GNU's.
test-tsan: export TSAN_OPTIONS := halt_on_error=1 ignore_noninstrumented_modules=1
test-tsan: test-packages clang-packages
	$(call cpp_tests,tsan,clang++,-O1 -g1 -fsanitize=thread,$(UNSANITIZABLE):OneDnn.*:*Forked*)

test-clang: test-packages clang-packages
	$(call cpp_tests,clang,clang++,-O2 -Werror,)

test-million: test-build
	OMP_WAIT_POLICY=passive build/test/cpp/conformance --cases 1000000 --size 30000 --seed 2
