//go:build !linux

package cli

import (
	"context"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

func offlineCache(context.Context, string, v1.Call_Cache_Action, []string) ([]*v1.CacheEntry, error) {
	return nil, usagef("--dir works only on Linux, on the node itself")
}
