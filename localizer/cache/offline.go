package cache

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/localizer"
)

// Offline lists, evicts or verifies the matching entries of a cache directory without asking an agent.
// While an agent has the directory, it refuses to evict, and leaves damaged entries in place.
func Offline(ctx context.Context, path string, action v1.Call_Cache_Action, match []string) ([]*v1.CacheEntry, error) {
	d, entries, err := openOffline(path)
	if err != nil {
		return nil, err
	}
	mayRemove := action != v1.Call_Cache_LIST
	if mayRemove {
		if err := d.Lock(); err == nil {
			defer d.Close()
		} else if mayRemove = false; action == v1.Call_Cache_EVICT {
			return nil, fmt.Errorf("%w: evict without --dir", err)
		}
	}
	mounts := mountTables()
	var views []*v1.CacheEntry
	for _, entry := range entries {
		if !entry.Matches(match) {
			continue
		}
		view := entry.View(holdersOf(entry, mounts))
		views = append(views, view)
		unwanted := action == v1.Call_Cache_EVICT
		if action == v1.Call_Cache_VERIFY {
			if err := Verify(ctx, entry); ctx.Err() != nil {
				return nil, ctx.Err()
			} else if err != nil {
				view.Problem, unwanted = err.Error(), true
			}
		} else if unwanted && len(view.Holders) > 0 {
			view.Problem = InUse(view.Holders)
		}
		if unwanted && mayRemove && len(view.Holders) == 0 {
			free, err := d.Remove(entry)
			if err := errors.Join(err, free()); err != nil {
				return nil, err
			}
		}
	}
	return views, nil
}

// InUse says why an entry was not evicted.
func InUse(holders []string) string { return "in use by " + strings.Join(holders, ", ") }

func openOffline(path string) (*Dir, []localizer.Entry, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, nil, err
	}
	d := &Dir{Path: path}
	if err := d.refuseForeignFiles(); errors.Is(err, fs.ErrPermission) {
		return nil, nil, fmt.Errorf("only root can read %s: use sudo, or leave out --dir", path)
	} else if errors.Is(err, ErrForeign) {
		return nil, nil, fmt.Errorf("%s is not a cache directory: name the one that holds README.txt and filecache/", path)
	} else if err != nil {
		return nil, nil, err
	}
	entries, _, err := d.scan()
	return d, entries, err
}

type mountTable struct {
	pid  string
	text []byte
}

// mountTables reads one table for each mount namespace: containers outlive their agent.
func mountTables() (tables []mountTable) {
	seen := map[string]bool{}
	for _, process := range glob("/proc", "[0-9]*") {
		// A process that ends meanwhile holds nothing.
		namespace, _ := os.Readlink(process + "/ns/mnt")
		if !seen[namespace] {
			text, err := os.ReadFile(process + "/mountinfo")
			seen[namespace] = err == nil
			tables = append(tables, mountTable{filepath.Base(process), text})
		}
	}
	return tables
}

func holdersOf(entry localizer.Entry, tables []mountTable) (holders []string) {
	for _, table := range tables {
		if bytes.Contains(table.text, []byte("/"+entry.ID+"/content")) {
			holders = append(holders, "process "+table.pid)
		}
	}
	return holders
}
