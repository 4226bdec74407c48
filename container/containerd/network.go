package containerd

// BridgeProblem says why this node cannot give bridge networks, or nothing if it can.
func (r *Runtime) BridgeProblem() string { return "bridge networks are not built yet" }
