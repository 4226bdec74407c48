// Bobbin runs batch jobs on a cluster whose nodes cache their inputs.
package main

import (
	"context"
	"os"

	"github.com/bobbin-run/bobbin/internal/cli"
)

func main() {
	os.Exit(cli.Main(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
