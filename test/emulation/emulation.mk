# The library's object code on CPUs that the host is not. See docs/testing.md.
EMULATION_PACKAGES := lz4 patch xz-utils qemu-user g++-aarch64-linux-gnu

.PHONY: test-emulation
test:: test-emulation

# Where the packages cannot be installed, the tests that need them say so: a skip, or in CI a failure.
test-emulation: test-build
	-@scripts/system-packages.sh $(EMULATION_PACKAGES)
	DEPS=$(abspath $(DEPS)) $(PYTHON) -m pytest -q test/emulation
