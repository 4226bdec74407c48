# Each target installs the system packages that it needs. Run make as yourself: it compiles as you,
# and uses sudo only for those packages and for the programs that start containers.

export CGO_ENABLED := 0
# Go's own installer leaves it off the PATH.
export PATH := $(PATH):/usr/local/go/bin

# The tests draw the same cases every time; `make test RAPID_SEED=0` draws new ones.
export RAPID_SEED ?= 1
export RAPID_NOFAILFILE ?= true

PACKAGES ?= ./...
# Most test programs run daemons or containers beside themselves, so each gets two cores.
TEST_PROGRAMS ?= $(shell echo $$(( $$(nproc) < 4 ? 1 : $$(nproc) / 2 )))

# Through env, because make before 4.4 looks for programs on the PATH that it was started with.
GO := env go
TOOL = $(GO) tool -modfile=tools/$(1).mod $(1)

.PHONY: build demo test lint generate bench clean

build:
	@scripts/install-packages build
	scripts/build bin

demo: build
	@scripts/install-packages run
	@scripts/as-root scripts/demo

# make test PACKAGES=./rm/... ARGS='-run Gang -v'
test: build
	@scripts/install-packages run test
	@scripts/as-root true
	$(GO) test -exec "'$(CURDIR)/scripts/as-root'" -p $(TEST_PROGRAMS) -count=1 -timeout 30m $(PACKAGES) $(ARGS)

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
	$(GO) test ./api/jobfile ./internal/cli -run IsCurrent -update

# make bench ARGS='-runs 7 P3 P4'; ARGS=-help lists the cases.
bench: build
	@scripts/install-packages run bench
	$(GO) build -o .build/bench ./e2e/bench
	@scripts/as-root .build/bench $(ARGS)

clean:
	rm -rf bin .build
