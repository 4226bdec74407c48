//go:build cgo

// Package containerinit takes over the program that imports it when libcontainer runs that program
// as a container's first process. As a package of its own it does so before those that only the
// resident process needs are initialized. It stores nothing.
package containerinit

import (
	"os"

	"github.com/opencontainers/runc/libcontainer"
	_ "github.com/opencontainers/runc/libcontainer/nsenter" // enters the namespaces before Go starts
)

func init() {
	if len(os.Args) > 1 && os.Args[1] == "init" {
		libcontainer.Init()
	}
}
