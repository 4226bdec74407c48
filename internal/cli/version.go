package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

func (a *app) versionCommand() *cobra.Command {
	return a.withFormat(&cobra.Command{
		Use:     "version",
		Short:   "Print this program's version",
		Example: "  bobbin version",
		Args:    takes(),
		RunE: a.do(func(context.Context, []string) error {
			version, platform := "unknown", runtime.GOOS+"/"+runtime.GOARCH
			if info, ok := debug.ReadBuildInfo(); ok {
				version = info.Main.Version
			}
			if a.json {
				encoder := json.NewEncoder(a.console.stdout)
				encoder.SetIndent("", "  ")
				return encoder.Encode(map[string]string{"version": version, "go": runtime.Version(), "platform": platform})
			}
			_, err := fmt.Fprintf(a.console.stdout, "bobbin %s (%s, %s)\n", version, runtime.Version(), platform)
			return err
		}),
	})
}
