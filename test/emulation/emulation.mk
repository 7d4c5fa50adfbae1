# The library's object code on CPUs that the host is not. See docs/testing.md.
EMULATION_PACKAGES := lz4 patch xz-utils qemu-user g++-aarch64-linux-gnu
EMULATION_PYTEST = DEPS=$(abspath $(DEPS)) JOBS=$(JOBS) $(PYTHON) -m pytest -q test/emulation

.PHONY: test-emulation
test:: test-emulation

# Without their packages the tests still run, to say what is missing: as a skip, in CI as a failure.
test-emulation: test-build
	-@scripts/system-packages.sh $(EMULATION_PACKAGES)
	$(EMULATION_PYTEST)

test-full:: test-emulation
	$(EMULATION_PYTEST) -m slow
