// Command bobbin-executor is process 1 of every container. The agent starts it; people do not.
package main

import (
	"os"

	"github.com/bobbin-run/bobbin/container/executor"
)

func main() { os.Exit(executor.Main()) }
