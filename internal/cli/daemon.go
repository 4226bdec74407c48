package cli

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/bobbin-run/bobbin/internal/config"
)

// The daemons are a program of their own, so that every other command starts without containerd's libraries.
const daemonProgram = "bobbind"

func (a *app) daemonCommands() []*cobra.Command {
	commands := []*cobra.Command{
		{Use: "dev", Short: "Run a whole cluster on this machine", Example: "  sudo bobbin dev --nodes 3"},
		{Use: "manager", Short: "Run the manager", Example: "  bobbin manager --config-file manager.yaml"},
		{Use: "agent", Short: "Run a node's agent", Example: "  sudo bobbin agent --config-file agent.yaml"},
	}
	for _, cmd := range commands {
		cmd.DisableFlagParsing = true
		cmd.RunE = func(_ *cobra.Command, args []string) error { return a.becomeDaemon(cmd.Name(), args...) }
		cmd.SetHelpFunc(func(*cobra.Command, []string) {
			fmt.Fprintf(a.console.stderr, "bobbin: %v\n", a.becomeDaemon(cmd.Name(), "--help"))
		})
	}
	return commands
}

// becomeDaemon returns only if it fails.
func (a *app) becomeDaemon(name string, args ...string) error {
	if runtime.GOOS != "linux" {
		return usagef("`bobbin %s` runs only on Linux: use a cluster there, with BOBBIN_CONFIG", name)
	}
	path, err := config.Sibling(daemonProgram)
	if err == nil {
		err = fmt.Errorf("cannot run %s: %w", path, syscall.Exec(path, append([]string{path, name}, args...), os.Environ()))
	}
	return a.classify(context.Background(), err)
}
