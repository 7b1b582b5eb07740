# Each target first installs the Debian packages that it lacks. Cargo builds as you; sudo is used
# to install packages and to run what was built.
#
#   make build        build target/release/twinpath
#   make demo         ...and run its demo
#   make bench        ...and time the functions in both engines
#   make lint         check the format and the warnings of the Rust, C, Python and shell
#   make test         lint, build and run every test, then test-sanitize and test-guest
#   make test-sanitize
#                     run the packet and firewall tests with ASan and UBSan in the native C
#   make test-guest   run GUEST_TESTS on the oldest supported kernel, in QEMU

SHELL := /bin/bash
.SHELLFLAGS := -eu -o pipefail -c

# Arguments of `cargo test --workspace` that select the guest's tests. Select by --test or by
# name: with -p, Cargo would resolve other features and build everything again.
GUEST_TESTS ?= --test isolation --test topology --test veth_xdp --test packets
# The tests with real traffic, of which all would take an hour there. Names select in every binary
# of a call, so these have a call of their own.
GUEST_LIVE_TESTS ?= --test live -- tcp_and_udp_reach first_datagrams_wait_for_neighbours::user \
	generic_xdp_on_both_sides::user vlan_devices_above vlan_devices_as_ports::user
# 6.1 or latest
GUEST_KERNEL ?= 6.1

export CARGO_TARGET_DIR := $(CURDIR)/target
CARGO := scripts/cargo
TWINPATH := target/release/twinpath

# $(call test_under,COMMAND) runs each test binary as an argument of COMMAND.
test_under = $(CARGO) test --locked --workspace --no-fail-fast \
	--config 'target."cfg(unix)".runner = "$(1)"'

.PHONY: build demo bench lint test test-sanitize test-guest deps-build deps-lint deps-test
# apt and Cargo each hold a lock, and tests want the CPUs to themselves.
.NOTPARALLEL:

build: deps-build
	$(CARGO) build --locked --release --package twinpath

demo: build
	scripts/as-root $(TWINPATH) demo

bench: build
	scripts/as-root $(TWINPATH) bench functions

# The build scripts make errors of clang's warnings.
lint: deps-lint
	$(CARGO) fmt --all --check
	git ls-files -z '*.c' '*.h' | xargs -0 -r clang-format --dry-run -Werror
	shellcheck .ci/run scripts/*
	git ls-files -z '*.py' | xargs -0 -r pyflakes3
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

test: deps-test lint build
	$(call test_under,scripts/as-root)
	$(MAKE) --no-print-directory test-sanitize test-guest

# Only the data path and what depends on it are built again.
test-sanitize: deps-test
	$(call test_under,scripts/as-root) --features twinpath-datapath/sanitize \
		--test packets --test firewall

test-guest: deps-test
	@if scripts/guest-fetch $(GUEST_KERNEL) >/dev/null; then \
		set -x; $(call test_under,scripts/guest $(GUEST_KERNEL)) $(GUEST_TESTS); \
		$(call test_under,scripts/guest $(GUEST_KERNEL)) $(GUEST_LIVE_TESTS); \
	elif [[ $${CI-} == true ]]; then \
		echo "test-guest: no guest, and with CI=true it may not be skipped" >&2; exit 1; \
	else \
		echo "SKIPPED test-guest: no guest with kernel $(GUEST_KERNEL), for the reason above" >&2; \
	fi

deps-build deps-lint deps-test: deps-%:
	@scripts/install-deps $*
