//go:build cgo

// Command bobbin-shimd runs containers for containerd. bobbin-shim starts it.
//
// Build it with cgo, libseccomp and -tags seccomp,runc_nocriu,netgo,osusergo.
package main

import (
	"fmt"
	"os"
	"runtime"

	_ "github.com/bobbin-run/bobbin/container/shim/containerinit"
	"github.com/bobbin-run/bobbin/container/shim/resident"
)

// libcontainer moves threads into containers' mount namespaces, and lets them end there. The main
// thread cannot end, and /proc/self speaks for it, so no other goroutine may have it.
func init() { runtime.LockOSThread() }

func main() {
	if err := resident.Run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "bobbin-shimd:", err)
		os.Exit(1)
	}
}
