# Each target installs the system packages that it needs. Run make as yourself: it compiles as you,
# and uses sudo only for those packages and for the programs that start containers.

export CGO_ENABLED := 0
# Go's own installer leaves it off the PATH.
export PATH := $(PATH):/usr/local/go/bin

# The tests draw the same cases every time; `make test RAPID_SEED=0` draws new ones.
export RAPID_SEED ?= 1
export RAPID_NOFAILFILE ?= true

PACKAGES ?= ./...
# Most test programs run daemons or containers beside themselves, so each gets two cores. Two always fit: they wait a lot.
TEST_PROGRAMS ?= $(shell echo $$(( $$(nproc) < 4 ? 2 : $$(nproc) / 2 )))

# Through env, because make before 4.4 looks for programs on the PATH that it was started with.
GO := env go
TOOL = $(GO) tool -modfile=tools/$(1).mod $(1)
GO_TEST_AS_ROOT := $(GO) test -exec "'$(CURDIR)/scripts/as-root'" -count=1 -timeout 30m

.PHONY: build bundle install uninstall package clients test-install demo test-needs test test-cgroup2 test-containerd2 sim chaos chaos-soak chaos-failover chaos-breaks lint generate bench screenshot clean

build:
	@scripts/install-packages build
	scripts/build bin

bundle:
	@scripts/install-packages build
	scripts/bundle

# make install PREFIX=$HOME/.local; DESTDIR and SYSCONFDIR work too.
PREFIX ?= /usr/local
# sudo only if the nearest directory that exists is not ours to write.
INSTALL = dir='$(DESTDIR)$(PREFIX)'; until [ -e "$$dir" ]; do dir=$$(dirname "$$dir"); done; \
	$$([ -w "$$dir" ] || echo scripts/as-root) env PREFIX='$(PREFIX)' SYSCONFDIR='$(SYSCONFDIR)' DESTDIR='$(DESTDIR)'
install: bundle
	@$(INSTALL) .build/bundle/install
	@$(if $(DESTDIR),,scripts/install-packages run || echo 'Without those, this host can be a client or a manager, but not a node.')

uninstall:
	@$(INSTALL) packaging/install --uninstall

# Into dist/: a .deb, an .rpm and a tar.gz for this host's architecture.
package: bundle
	scripts/package

# Into dist/: the client commands alone, for other systems.
CLIENTS ?= darwin/arm64 darwin/amd64 windows/amd64
clients:
	scripts/clients $(CLIENTS)

# make test-install WAYS='deb git'
test-install: package
	@scripts/install-packages run install
	scripts/test-install $(WAYS)

demo: build
	@scripts/install-packages run
	@scripts/as-root scripts/demo

test-needs:
	@scripts/install-packages run test
	@scripts/as-root true
	@$(GO) mod download -modfile=tools/grpcurl.mod

# make test PACKAGES=./rm/... ARGS='-run Gang -v'
test: build test-needs
	BOBBIN_E2E_BIN='$(CURDIR)/bin' $(GO_TEST_AS_ROOT) -p $(TEST_PROGRAMS) $(PACKAGES) $(ARGS)

# The same, for the packages that use containerd, with the release that go.mod names first on the PATH.
CONTAINERD2 := $(CURDIR)/.build/containerd2
CONTAINERD2_PACKAGES := ./container/... ./e2e ./e2e/chaos
test-containerd2:
	$(GO) mod download github.com/containerd/containerd/v2
	$(GO) build -C "$$($(GO) list -m -f '{{.Dir}}' github.com/containerd/containerd/v2)" -mod=readonly \
		-tags no_btrfs,no_devmapper,no_zfs,no_cri -o '$(CONTAINERD2)/' ./cmd/containerd ./cmd/ctr ./cmd/containerd-shim-runc-v2
	PATH='$(CONTAINERD2)':"$$PATH" $(MAKE) test PACKAGES='$(if $(filter file,$(origin PACKAGES)),$(CONTAINERD2_PACKAGES),$(PACKAGES))'

# The guest is emulated and slow, so by default it runs the scripts that depend most on cgroups.
GUEST_SCRIPTS ?= run_failures|run_interrupted|daemon_restarts|images|leak_check|monitoring|reuse_failures|reuse_isolation
test-cgroup2: build
	@scripts/install-packages run test guest
	$(GO) test -c -o .build/e2e.test ./e2e
	cd e2e && ../scripts/as-root ../scripts/in-guest env BOBBIN_E2E_BIN=../bin ../.build/e2e.test -test.parallel 1 -test.run 'TestScripts/^($(GUEST_SCRIPTS))$$'

# make sim SEEDS=100000
SEEDS ?= 100000
sim:
	$(GO) test -count=1 -timeout 0 ./e2e/sim -v -seeds $(SEEDS) $(ARGS)

# make chaos ARGS='-seed 7'; the daemons get your BOBBIN_* variables.
chaos: test-needs
	$(GO_TEST_AS_ROOT) ./e2e/chaos -run TestChaos -v -faults 500 -attempts 10000 -limit 25m $(ARGS)

# The same for 40 minutes, in which the manager is never killed, so that slow growth shows.
chaos-soak: test-needs
	$(GO_TEST_AS_ROOT) -timeout 0 ./e2e/chaos -run TestChaos -v -faults 500 -attempts 10000 -soak 40m -limit 60m $(ARGS)

# The same, with a standby and three etcd members.
chaos-failover: test-needs
	$(GO_TEST_AS_ROOT) ./e2e/chaos -run TestFailover -v -failover-faults 200 -limit 25m $(ARGS)

# Shows that the chaos test can fail: each deliberate break must be caught.
chaos-breaks: test-needs
	$(GO_TEST_AS_ROOT) ./e2e/chaos -run TestBreaks -v -breaks . $(ARGS)

# With cgo, so that the resident shim is checked too.
lint: export CGO_ENABLED := 1
lint:
	@scripts/install-packages build
	$(GO) vet ./...
	$(call TOOL,golangci-lint) run ./...
	$(GO) mod tidy -diff
	scripts/check-generated

generate:
	$(call TOOL,buf) generate
	$(GO) run ./internal/diagrams docs/state-machines.md
	$(GO) test ./api/jobfile ./internal/cli ./packaging -run IsCurrent -update

# make bench ARGS='-runs 7 P3 P4'; ARGS=-help lists the cases.
bench: build
	@scripts/install-packages run bench
	$(GO) build -o .build/bench ./e2e/bench
	@scripts/as-root .build/bench $(ARGS)

screenshot: test-needs
	$(GO_TEST_AS_ROOT) ./e2e/browser -run TestEachPageFitsItsWindow -screenshot '$(CURDIR)/docs/dashboard.png'

clean:
	rm -rf bin .build dist
