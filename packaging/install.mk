# Included by the Makefile. The scripts describe the variables.

export PREFIX DESTDIR PROVIDERDIR

scripts += $(addprefix packaging/,check deb install layout.sh uninstall) cli/tests/remote prov/spool/tests/run

.PHONY: install uninstall deb test-shipped

# Under sudo, cargo is seldom on the path, and would leave files that the user cannot remove.
install: $(if $(and $(SUDO_USER),$(wildcard $(release)/weft)),,build) ## Install weft; takes PREFIX and DESTDIR
	@packaging/install

uninstall: ## Remove what install put there
	@packaging/uninstall

deb: build ## Build a Debian package, into target/deb
	@packaging/deb

test: test-shipped

test-shipped: system build
	packaging/check
	cli/tests/remote /usr
	prov/spool/tests/run
