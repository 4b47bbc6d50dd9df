# `make help` lists the commands.

CARGO_TARGET_DIR ?= target
HOSTS ?= .hosts
GUEST ?= .guest
FEATURES ?= verbs
VERBS ?= link suite pingpong mpi

release := $(abspath $(CARGO_TARGET_DIR))/release
hosts := $(abspath $(HOSTS))
features := $(addprefix --features weft-provider/,$(FEATURES))
scripts := .ci/run $(wildcard scripts/* fabtests/hosts/*) fabtests/mpi/run
scripts += $(addprefix fabtests/verbs/,boot checks init install require)

export CARGO_TARGET_DIR
export FI_PROVIDER_PATH := $(release)
export FI_WEFT_IFACE := lo

# The checks would compete for the cores.
.NOTPARALLEL:
.PHONY: test-verbs toolchain
.PHONY: build demo test test-hosts bench lint clean help system hosts weft-bench

build: toolchain ## Build target/release/libweft_fi.so
	cargo build --locked --release --package weft-provider $(features)

demo: system build weft-bench ## List weft, run an MPI program on it, compare it with stock shm
	@scripts/demo

test: system build ## Run every test on the system's libfabric and Open MPI
	cargo test --locked --workspace $(features)
	fabtests/hosts/run /usr
	fabtests/mpi/run /usr 2 8

test-hosts: system hosts build ## Run the suite on libfabric 2.6, MPICH 5 and Open MPI 5
	LD_LIBRARY_PATH=$(hosts)/mpich/lib cargo test --locked --workspace $(features) --bin fabtests
	fabtests/hosts/run $(hosts)/mpich
	fabtests/mpi/run $(hosts)/mpich 2 8
	fabtests/mpi/run $(hosts)/openmpi 2 8

test-verbs: system build ## Run the verbs link on Soft-RoCE, in an emulated machine
	cargo build --locked --package weft-fabtests
	@fabtests/verbs/install $(GUEST)
	fabtests/verbs/boot $(GUEST) fabtests/verbs/checks $(VERBS)

bench: system hosts build weft-bench ## Measure weft beside its peers, into target/bench
	@scripts/bench $(hosts)/openmpi $(BENCH)

lint: toolchain ## Check formatting, and run clippy and shellcheck
	@scripts/require rust libfabric lint
	cargo fmt --all --check
	cargo clippy --locked --workspace $(features) --all-targets -- -D warnings
	cargo clippy --locked --package weft-transport -- -D warnings
	shellcheck --external-sources $(scripts)

clean: ## Remove what was built or fetched
	cargo clean
	rm -rf .hosts .guest

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-11s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo '  FI_WEFT_LINKS=tcp make test        tests another link'
	@echo '  make FEATURES=                     builds without the verbs link'
	@echo '  make bench BENCH="latency rate"    passes arguments to weft-bench'

toolchain:
	@scripts/require rust
	@$(if $(filter verbs,$(FEATURES)),fabtests/verbs/require)

system:
	@scripts/require rust libfabric mpi

hosts:
	@fabtests/hosts/install $(hosts)

weft-bench:
	cargo build --locked --release --package weft-bench
