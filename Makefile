# `make help` lists the commands.

CARGO_TARGET_DIR ?= target
HOSTS ?= .hosts
GUEST ?= .guest
FEATURES ?= verbs
# The cases that test-links leaves out.
SKIP ?=
# Part of the names of the cases that test-net runs over the slow wire.
SLOW ?=
VERBS ?= link suite pingpong mpi gpu

release := $(abspath $(CARGO_TARGET_DIR))/release
hosts := $(abspath $(HOSTS))
features := $(addprefix --features weft-provider/,$(FEATURES))
# With one set of packages and features, the checks share what they compile.
workspace := --locked --workspace $(features)
suite := cargo test $(workspace) --bin fabtests
# libfabric 2.6. Each case loads the providers anew, and Debian's takes a tenth of a second for that.
newest := LD_LIBRARY_PATH=$(hosts)/mpich/lib
railed := $(newest) FI_WEFT_LINKS=tcp FI_WEFT_RAILS=127.0.0.1,::1 FI_WEFT_STRIPE_MIN=64K
transport := cargo test --locked --package weft-transport
scripts := .ci/run $(wildcard scripts/* fabtests/hosts/* fabtests/net/*.sh) fabtests/mpi/run fabtests/net/run fabtests/net/slow
scripts += $(addprefix fabtests/verbs/,boot checks init install) fabtests/release/run fabtests/gpu/run benches/rails
# Not "possible": the test harness itself leaves one such block.
leaks := definite,indirect
valgrind := valgrind -q --error-exitcode=1 --leak-check=full --show-leak-kinds=$(leaks) --errors-for-leak-kinds=$(leaks)

export CARGO_TARGET_DIR
export FI_PROVIDER_PATH := $(release)
export FI_WEFT_IFACE := lo

# The checks would compete for the cores.
.NOTPARALLEL:
.PHONY: build demo bench simulate lint clean help toolchain system hosts guest
.PHONY: test test-links test-net test-models test-leaks test-hosts test-verbs test-release test-packages
.PHONY: test-gpu test-gpu-stand-in

build: toolchain ## Build weft, spool and the weft command, into target/release
	@scripts/require libfabric
	cargo build --locked --release --package weft-provider --package weft-as-tcp --package spool --package weft-cli $(features)
	@install -D -m 644 $(release)/libweft_as_tcp.so $(release)/as-tcp/libweft-as-tcp-fi.so

demo: system build ## List weft, run an MPI program on it, compare it with stock shm
	@scripts/demo

test: system build ## Run every test on the system's libfabric and Open MPI
	cargo test $(workspace)
	fabtests/hosts/run /usr
	fabtests/mpi/run /usr 2 8

# The two cases left out of the mix count all their peers on one link.
test-links: system hosts build ## Run the suite and the three MPIs over TCP, and the suite over a mix
	FI_WEFT_LINKS=tcp $(suite) -- $(SKIP:%=--skip %)
	$(railed) $(suite) -- rma
	$(railed) $(suite) -- order::
	FI_WEFT_LINKS=tcp fabtests/hosts/run /usr
	FI_WEFT_LINKS=tcp fabtests/mpi/run /usr 4
	FI_WEFT_LINKS=tcp fabtests/mpi/run $(hosts)/mpich 4
	FI_WEFT_LINKS=tcp fabtests/mpi/run $(hosts)/openmpi 4
	$(CC) -shared -fPIC -Wall -Wextra -Werror -o $(release)/mix.so fabtests/net/mix.c
	$(newest) $(suite) \
		--config "target.'cfg(unix)'.runner = 'env LD_PRELOAD=$(release)/mix.so'" \
		-- --skip heavy:: --skip every_peer_gets_one_notice --skip the_source_of_a_query

# The slow wire does without the cases that take thousands of round trips.
test-net: system hosts build ## Test between hosts that are network namespaces, with delay, cuts and loss
	@scripts/require nftables
	$(newest) FI_WEFT_LINKS=tcp $(suite) --config "target.'cfg(unix)'.runner = '$(CURDIR)/fabtests/net/slow'" \
		-- $(SLOW) $(addprefix --skip ,heavy:: cost:: containers:: reopening_leaks it_seldom_wakes it_takes_over)
	fabtests/net/run /usr $(hosts)/mpich $(hosts)/openmpi

test-models: ## Check the ring, the wake-up, the peer list and the workers' locks with loom
	@scripts/require rust
	RUSTFLAGS='--cfg loom' $(transport) --package weft-core --target-dir $(CARGO_TARGET_DIR)/loom --lib ::model::

test-leaks: toolchain ## Run the close, churn and soundness tests under valgrind
	@scripts/require libfabric valgrind
	cargo test $(workspace) --config "target.'cfg(unix)'.runner = '$(valgrind)'" --test teardown --test soundness -- --skip flow::

simulate: ## Run a million simulated schedules
	@scripts/require rust
	WEFT_SIM_SCHEDULES=1000000 $(transport) --lib schedules -- --nocapture
	WEFT_SIM_ENDPOINTS=2048 $(transport) --lib ucm::all_to_all -- --nocapture --test-threads 1

test-hosts: system hosts build ## Run the suite on libfabric 2.6, MPICH 5 and Open MPI 5
	$(newest) $(suite) -- --skip heavy::
	fabtests/hosts/run $(hosts)/mpich
	fabtests/mpi/run $(hosts)/mpich 2 8
	fabtests/mpi/run $(hosts)/openmpi 2 8
	cli/tests/remote $(hosts)/mpich
	cli/tests/remote $(hosts)/openmpi

test-verbs: system $(if $(filter gpu,$(VERBS)),hosts) guest build ## Run the verbs link on Soft-RoCE, in an emulated machine
	cargo build $(workspace) --bin fabtests-verbs $(if $(filter suite gpu,$(VERBS)),--bin fabtests)
	FABTESTS_OPEN_MPI=$(hosts)/openmpi fabtests/verbs/boot $(GUEST) fabtests/verbs/checks $(VERBS)

test-gpu: hosts build ## Run the suite and Open MPI with buffers on a GPU
	fabtests/gpu/run gpu $(hosts)/openmpi $(suite) --

test-gpu-stand-in: hosts build ## Run the same on a stand-in for the CUDA driver
	fabtests/gpu/run stand-in $(hosts)/openmpi $(suite) --

test-release: ## Run the released providers and example on today's libraries
	@scripts/require rust libfabric
	fabtests/release/run

test-packages: ## Package the libraries, and build them with the oldest Rust that they declare
	@scripts/require rust
	@scripts/check-packages $(hosts)

bench: system hosts build ## Measure weft beside its peers, into target/bench
	@scripts/bench $(hosts)/openmpi $(BENCH)

lint: toolchain ## Check formatting, and run clippy, rustdoc and shellcheck
	@scripts/require rust libfabric lint
	cargo fmt --all --check
	cargo clippy $(workspace) --all-targets -- -D warnings
	cargo clippy --locked --package weft-transport -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc $(workspace) --no-deps --lib
	shellcheck --external-sources $(scripts)

clean: ## Remove what was built or fetched
	cargo clean
	rm -rf .hosts .guest

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-17s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
	@echo
	@echo '  FI_WEFT_LINKS=tcp make test        tests another link'
	@echo '  make FEATURES=                     builds without the verbs link'
	@echo '  make bench BENCH="latency rate"    passes arguments to weft bench'

toolchain:
	@scripts/require rust $(filter verbs,$(FEATURES))

system:
	@scripts/require rust libfabric mpi

hosts:
	@fabtests/hosts/install $(hosts)

guest:
	@fabtests/verbs/install $(GUEST)

include packaging/install.mk
