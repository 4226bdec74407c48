// Command bobbind is what `bobbin dev`, `bobbin manager` and `bobbin agent` run, and the agent's workers.
// It is a program of its own so that the client commands start quickly.
package main

import (
	"os"

	"github.com/bobbin-run/bobbin/internal/daemon"
	"github.com/bobbin-run/bobbin/localizer/worker"
)

func main() {
	if len(os.Args) == 2 && os.Args[1] == "worker" {
		worker.Main()
		return
	}
	os.Exit(daemon.Main())
}
