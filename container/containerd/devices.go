package containerd

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
)

// readDevices reads the files afresh, as a driver's upgrade rewrites them. A damaged file hides only
// its own devices.
func (r *Runtime) readDevices() (*cdi.Cache, error) {
	return cdi.NewCache(cdi.WithSpecDirs(r.config.CDIDirs...), cdi.WithAutoRefresh(false))
}

// Devices returns the qualified names of the CDI devices of a kind, each physical device once, in order.
// If there are none, a damaged CDI file is an error.
func (r *Runtime) Devices(kind string) ([]string, error) {
	known, err := r.readDevices()
	if err != nil {
		return nil, err
	}
	var names []string
	seen := map[string]bool{}
	for _, name := range slices.Sorted(slices.Values(known.ListDevices())) {
		if !strings.HasPrefix(name, kind+"=") || name == kind+"=all" {
			continue
		}
		if key := identity(known.GetDevice(name)); !seen[key] {
			seen[key] = true
			names = append(names, name)
		}
	}
	if len(names) > 0 {
		return names, nil
	}
	if known.GetDevice(kind+"=all") != nil {
		return []string{kind + "=all"}, nil
	}
	if err := known.Refresh(); err != nil {
		return nil, fmt.Errorf("cannot read the CDI files: %w", err)
	}
	return nil, nil
}

// identity is the same for two names of one device.
func identity(device *cdi.Device) string {
	var paths []string
	for _, node := range device.ContainerEdits.DeviceNodes {
		paths = append(paths, cmp.Or(node.HostPath, node.Path)+" "+node.Path)
	}
	if len(paths) == 0 {
		edits, _ := json.Marshal(device.ContainerEdits) // they were read from JSON
		return string(edits)
	}
	slices.Sort(paths)
	return strings.Join(paths, "\n")
}

// addDevices returns the variables that the devices set. They are for the task, not for the executor.
func (r *Runtime) addDevices(s *specs.Spec, names []string) (env []string, _ error) {
	if len(names) == 0 {
		return nil, nil
	}
	known, err := r.readDevices()
	if err != nil {
		return nil, err
	}
	own := s.Process.Env
	s.Process.Env = nil
	if _, err := known.InjectDevices(s, names...); err != nil {
		return nil, fmt.Errorf("cannot give the task its devices: %w", err)
	}
	env = s.Process.Env
	// Vendors' hooks read the variables from the configuration.
	s.Process.Env = lastOfEachName(slices.Concat(env, own))
	return env, nil
}
