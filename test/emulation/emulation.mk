# The library's object code on CPUs that the host is not. See docs/testing.md.
EMULATION_PYTEST = DEPS=$(abspath $(DEPS)) JOBS=$(JOBS) \
  $(PYTHON) -m pytest $(PYTEST_OPTIONS) test/emulation

# Without these the tests still run, to say what is missing: as a skip, in CI as a failure.
OPTIONAL_PACKAGES += $(call for_goals,test test-full test-emulation,\
  lz4 patch xz-utils qemu-user g++-aarch64-linux-gnu)

.PHONY: test-emulation
test:: test-emulation

test-emulation: test-build
	$(EMULATION_PYTEST)

test-full:: test-emulation
	$(EMULATION_PYTEST) -m slow
