# `make help` lists the commands.

CARGO_TARGET_DIR ?= target
HOSTS ?= .hosts

release := $(abspath $(CARGO_TARGET_DIR))/release
hosts := $(abspath $(HOSTS))
scripts := .ci/run $(wildcard scripts/* fabtests/hosts/*) fabtests/mpi/run

export CARGO_TARGET_DIR
export FI_PROVIDER_PATH := $(release)
export FI_WEFT_IFACE := lo

# The checks would compete for the cores.
.NOTPARALLEL:
.PHONY: build demo test test-hosts bench lint clean help system hosts weft-bench

build: ## Build target/release/libweft_fi.so
	@scripts/require rust
	cargo build --locked --release --package weft-provider

demo: system build weft-bench ## List weft, run an MPI program on it, compare it with stock shm
	@scripts/demo

test: system build ## Run every test on the system's libfabric and Open MPI
	cargo test --locked --workspace
	fabtests/hosts/run /usr
	fabtests/mpi/run /usr 2 8

test-hosts: system hosts build ## Run the suite on libfabric 2.6, MPICH 5 and Open MPI 5
	LD_LIBRARY_PATH=$(hosts)/mpich/lib cargo test --locked --workspace --bin fabtests
	fabtests/hosts/run $(hosts)/mpich
	fabtests/mpi/run $(hosts)/mpich 2 8
	fabtests/mpi/run $(hosts)/openmpi 2 8

bench: system hosts build weft-bench ## Measure weft beside its peers, into target/bench
	@scripts/bench $(hosts)/openmpi $(BENCH)

lint: ## Check formatting, and run clippy and shellcheck
	@scripts/require rust libfabric lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck --external-sources $(scripts)

clean: ## Remove what was built or fetched
	cargo clean
	rm -rf .hosts

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-11s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo '  FI_WEFT_LINKS=tcp make test        tests another link'
	@echo '  make bench BENCH="latency rate"    passes arguments to weft-bench'

system:
	@scripts/require rust libfabric mpi

hosts:
	@fabtests/hosts/install $(hosts)

weft-bench:
	cargo build --locked --release --package weft-bench
