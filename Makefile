# Each target first installs the Debian packages that it lacks. Cargo builds as you; sudo is used
# to install packages and to run what was built.
#
#   make build        build twinpath and twinpath-bench, in target/release
#   make demo         ...and run its demo
#   make bench        ...and time the functions in both engines
#   make deb          ...and pack it into target/twinpath_VERSION_ARCH.deb
#   make image        ...and build the container image `twinpath` of it, with podman
#   make lint         check the format and the warnings of the Rust, C, Python and shell
#   make check        lint and run the quick tests, which need no guest; it names what it leaves out
#   make golden       record the golden files again, after a change to help texts, JSON or replies
#   make test         lint, build and run every test, then the next three
#   make test-rust-example
#                     build, lint and run examples/payload-matcher, outside the workspace
#   make test-sanitize
#                     run the packet and firewall tests with ASan and UBSan in the native C
#   make test-vm      run the tests of .ci/guest-tests in QEMU: on the oldest supported kernel,
#                     and on emulated NICs with zero-copy
#   make test-vm-bonds
#                     ...those of .ci/guest-tests-bonds, which `make test` has no time for
#   make test-guest   ...only those for the oldest kernel
#   make test-node    install the Helm chart into a real Kubernetes node in QEMU, under traffic
#   make test-install run the README's `cargo install`, and its example with what that installs
#   make test-upgrade upgrade from a build of the last release, or $TWINPATH_OLD_PROGRAM, under traffic
#   make test-boot    boot a guest with systemd and the package, while packets arrive
#   make soak         run traffic, churn, reloads and moves under floods, for SOAK_SECONDS
#   make bench-sockets
#                     measure what opening and closing a socket costs a queue's traffic
#   make bench-restarts
#                     measure what a stop and the next start cost traffic, with and without zero-copy
#   make bench-changes
#                     measure what changes of routes and backends cost, beside the last release
#   make bench-dpdk   time the firewall beside DPDK's rte_hash, rte_fib and rte_acl
#   make bench-placement
#                     measure each placement's CPU time on veths, over a run whose mix changes

SHELL := /bin/bash
.SHELLFLAGS := -eu -o pipefail -c

# To have test-guest run other tests: arguments of `cargo test --workspace`, a call for each of the
# two. Select by --test or by name: with -p, Cargo would resolve other features and build again.
GUEST_TESTS ?=
GUEST_LIVE_TESTS ?=
# The kernel of test-guest: 6.1 or latest
GUEST_KERNEL ?= 6.1
SOAK_SECONDS ?= 600

export CARGO_TARGET_DIR := $(CURDIR)/target
# Where scripts/kube-fetch downloads to. Tests run as root, whose home may be another.
export TWINPATH_CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/twinpath
CARGO := scripts/cargo
SANITIZE := --features twinpath-datapath/sanitize
TWINPATH := target/release/twinpath
RUST_EXAMPLE := examples/payload-matcher
IDLE_LOG := target/idle-work.log

# $(call test_under,COMMAND) runs each test binary as an argument of COMMAND.
test_under = $(CARGO) test --locked --workspace --no-fail-fast \
	--config 'target."cfg(unix)".runner = "$(1)"'

.PHONY: build demo soak bench bench-sockets bench-restarts bench-changes bench-dpdk bench-placement
.PHONY: lint check golden test test-sanitize test-vm test-vm-bonds test-guest
.PHONY: deb image test-boot test-node build-rust-example test-rust-example
.PHONY: deps-build deps-deb deps-image deps-lint deps-test
# apt and Cargo each hold a lock, and tests want the CPUs first.
.NOTPARALLEL:

# A release must not obey the variables by which tests feign a load or a failure.
build: deps-build
	$(CARGO) build --locked --release --package twinpath
	! grep -aoE 'TWINPATH_(AUTO_COSTS|LOAD_SCALE|FAIL_POINTS)' $(TWINPATH)

demo: build
	scripts/as-root $(TWINPATH) demo

bench: build
	scripts/as-root $(TWINPATH) bench functions

deb: deps-deb build
	packaging/build-deb $(TWINPATH) target

# It goes into root's store, as only root's containers may load BPF.
image: deps-image build
	packaging/build-image $(TWINPATH) twinpath scripts/as-root podman

# The build scripts make errors of clang's warnings.
lint: deps-lint
	$(CARGO) fmt --all --check
	git ls-files -z '*.c' '*.h' | xargs -0 -r clang-format --dry-run -Werror
	shellcheck .ci/run scripts/* $$(git grep -lE '^#!/bin/(ba)?sh' packaging '*.sh')
	git ls-files -z '*.py' | xargs -0 -r pyflakes3
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

check: deps-test lint
	scripts/quick-tests

golden: deps-test
	UPDATE_EXPECT=1 $(call test_under,scripts/as-root) --test live -- golden

# The tests of the program wait half of their time, so work that minds no delay runs beside them.
# The pipe carries nothing. It keeps both in the foreground, where Ctrl-C reaches them.
test: deps-test lint
	scripts/kube-fetch
	$(CARGO) test --locked --workspace --no-run
	trap 'cat $(IDLE_LOG)' EXIT; \
		chrt --idle 0 $(MAKE) --no-print-directory build-rust-example test-sanitize &>$(IDLE_LOG) | \
		$(call test_under,scripts/as-root)
	$(MAKE) --no-print-directory test-rust-example test-vm

# With the workspace's versions, profile and target folder, few other crates are built again.
# Clippy stands in for the example's compiler, which spares a second pass over all of them.
build-rust-example: deps-test deps-lint
	cp Cargo.lock $(RUST_EXAMPLE)/
	$(CARGO) fmt --check --manifest-path $(RUST_EXAMPLE)/Cargo.toml
	RUSTC_WORKSPACE_WRAPPER=clippy-driver \
		$(CARGO) rustc --manifest-path $(RUST_EXAMPLE)/Cargo.toml -- -D warnings

test-rust-example: build-rust-example
	TWINPATH_RUST_EXAMPLE=$(CARGO_TARGET_DIR)/debug/payload-matcher \
		$(call test_under,scripts/as-root) --test live -- --ignored rust::example

# Only the data path and what depends on it are built again. The firewall's rule sets are cut to a
# twentieth, as compiling millions of rules is Rust's work.
test-sanitize: deps-test
	$(call test_under,scripts/as-root) $(SANITIZE) --test packets
	TWINPATH_TEST_SLOW=1 $(call test_under,scripts/as-root) $(SANITIZE) --test firewall

test-vm: deps-test
	scripts/guest-tests

test-vm-bonds: deps-test
	scripts/guest-tests -f .ci/guest-tests-bonds

test-guest: deps-test
ifeq ($(GUEST_TESTS)$(GUEST_LIVE_TESTS),)
	scripts/guest-tests -k $(GUEST_KERNEL) 6.1
else
	$(if $(GUEST_TESTS),$(call test_under,scripts/guest $(GUEST_KERNEL)) $(GUEST_TESTS))
	$(if $(GUEST_LIVE_TESTS),$(call test_under,scripts/guest $(GUEST_KERNEL)) $(GUEST_LIVE_TESTS))
endif

test-boot: deps-test build
	crates/twinpath/tests/packages/boot.py $(TWINPATH)

test-node: deps-test
	scripts/kube-fetch node
	$(call test_under,scripts/as-root) --test live -- --ignored --nocapture chart::node

.PHONY: test-install
test-install: deps-test
	$(call test_under,scripts/as-root) --test readme -- --ignored

.PHONY: test-upgrade
test-upgrade: deps-test
	old=$$(scripts/old-release); TWINPATH_OLD_PROGRAM=$$old \
		$(call test_under,scripts/as-root) --test live -- --ignored restarts::upgrade::

soak: deps-test
	TWINPATH_SOAK_SECONDS=$(SOAK_SECONDS) $(call test_under,scripts/as-root) --test live -- \
		--nocapture --include-ignored --test-threads=1 soak:: | sed -n 's/^\(test .* \)\?soak: //p'

# The guest's clock counts instructions, so the figures do not depend on this machine or its load.
COUNTING_GUEST := scripts/guest -q -icount -q shift=0,sleep=off
bench-sockets: deps-test
	for nic in '-n igb' '-n virtio' ''; do \
		$(CARGO) test --locked --workspace --test socket_cost \
			--config "target.'cfg(unix)'.runner = '$(COUNTING_GUEST) $$nic latest'" \
			-- --ignored --nocapture; \
	done

bench-restarts: deps-test
	for nic in '-n igb' '-n virtio'; do \
		$(CARGO) test --locked --workspace --test live \
			--config "target.'cfg(unix)'.runner = '$(COUNTING_GUEST) $$nic latest'" \
			-- --ignored --nocapture what_a_restart_costs; \
	done

bench-changes: deps-test build
	old=$$(scripts/old-release); TWINPATH_OLD_PROGRAM=$$old TWINPATH_PROGRAM=$(CURDIR)/$(TWINPATH) \
		$(call test_under,scripts/as-root) --test live -- \
		--ignored --nocapture --test-threads=1 changes::timing:: | grep -o 'cost: .*'

bench-dpdk: deps-test build
	scripts/build-dpdk-tables target/dpdk-tables
	scripts/as-root env TWINPATH_DPDK_TABLES=target/dpdk-tables $(TWINPATH) bench functions \
		--only firewall-exact,firewall-prefixes,firewall-ranges --entries 100,1000,10000,1000000

bench-placement: deps-test
	$(call test_under,scripts/as-root) --test live -- --ignored --nocapture cost:: | grep '^cost:'

deps-build deps-deb deps-image deps-lint deps-test: deps-%:
	@scripts/install-deps $*
