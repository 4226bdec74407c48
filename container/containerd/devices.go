package containerd

import "errors"

// Devices returns the qualified names of the CDI devices of a kind, each physical device once, in order.
func (r *Runtime) Devices(kind string) ([]string, error) { return nil, errors.ErrUnsupported }
