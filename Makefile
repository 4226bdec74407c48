# Each target installs the system packages that it needs, and uses sudo only for those and for containerd.

export CGO_ENABLED := 0

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
# Compile as the user, and run only the test programs as root.
AS_ROOT := $(if $(SUDO),-exec 'sudo --preserve-env=PATH,RAPID_SEED,RAPID_NOFAILFILE env PATH=$(PATH):/usr/sbin:/sbin')
TOOL = go tool -modfile=tools/$(1).mod $(1)

.PHONY: build demo test lint generate bench clean

build:
	go build -o bin/ ./cmd/...

demo: build
	@scripts/install-packages run
	@$(SUDO) scripts/demo

test: build
	@scripts/install-packages run test
	RAPID_SEED=1 RAPID_NOFAILFILE=1 go test $(AS_ROOT) -count=1 -timeout 30m ./...

lint:
	go vet ./...
	$(call TOOL,golangci-lint) run
	go mod tidy -diff
	@scripts/check-generated

generate:
	$(call TOOL,buf) generate
	go run ./internal/diagrams docs/state-machines.md
	go test ./api/jobfile ./internal/cli ./internal/daemon -run 'IsCurrent' -update

bench: build
	@scripts/install-packages run bench
	go build -o .build/bench ./e2e/bench
	$(SUDO) .build/bench $(ARGS)

clean:
	rm -rf bin .build
