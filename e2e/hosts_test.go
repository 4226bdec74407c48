package e2e

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/bobbin-run/bobbin/e2e/harness"
)

// hosts NAME...  makes the host desk and these, each a network namespace, with state under $CLUSTER.
// The program on-NAME runs a command there, and $IP_NAME is its address, with "_" for "-".
// Each host called node-N has a containerd of its own. Their daemons start with `daemon`.
var _ = define("hosts", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) > 0, "hosts NAME...")
	w := worldOf(ts)
	network, err := harness.NewNetwork(bin, ts.MkAbs("cluster"))
	ts.Check(err)
	w.atEnd(func() {
		finish := network.Close
		if w.t.Failed() {
			w.t.Log(network.Logs())
			finish = network.Stop
		}
		if err := finish(); err != nil {
			w.t.Error(err)
		}
	})
	ts.Setenv("CLUSTER", network.Dir)
	ts.Setenv("PATH", ts.MkAbs("hosts")+":"+ts.Getenv("PATH"))
	ts.Check(os.Mkdir(ts.MkAbs("hosts"), 0o755))
	introduceHost(ts, network.Desk)
	w.hosts = map[string]machine{}
	for _, name := range args {
		host, err := network.AddHost(name)
		ts.Check(err)
		introduceHost(ts, host)
		// The hosts share one file system and one host name, so these cannot be left at their defaults.
		env := []string{"BOBBIN_DIR=" + filepath.Join(network.Dir, name)}
		if strings.HasPrefix(name, "node-") {
			socket, err := host.StartContainerd()
			ts.Check(err)
			env = append(env, "BOBBIN_NAME="+name, "BOBBIN_CONTAINERD="+socket, "BOBBIN_BRIDGE_DNS="+network.Desk.IP)
		}
		w.hosts[name] = machine{host, env}
	}
})

// machine is a host, and the settings of its daemon.
type machine struct {
	*harness.Host
	env []string
}

func introduceHost(ts *testscript.TestScript, host *harness.Host) {
	enter := strings.Join(host.Command(context.Background()).Args, " ")
	ts.Check(os.WriteFile(ts.MkAbs("hosts/on-"+host.Name), fmt.Appendf(nil, "#!/bin/sh\nexec %s \"$@\"\n", enter), 0o755))
	ts.Setenv("IP_"+strings.ReplaceAll(host.Name, "-", "_"), host.IP)
}

// daemon HOST FILE [K=V...]  keeps the one shell command in FILE running on a host
var _ = define("daemon", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) > 1 && worldOf(ts).hosts[args[0]].Host != nil, "daemon HOST FILE [K=V...]")
	host := worldOf(ts).hosts[args[0]]
	host.Supervise(host.Name, append(args[2:], host.env...), "env", "-C", ts.MkAbs("."), "sh", "-c", "exec "+ts.ReadFile(args[1]))
})

var commentedBlock = regexp.MustCompile("(?s)```sh\n(?:# ([^\n]*)\n)?(.*?)```")

// manual PAGE [OLD=NEW...]  writes each shell block of a page to a file named for the comment that opens it,
// such as on-each-node.sh, with texts replaced and without sudo. It prints the names.
var _ = define("manual", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) > 0, "manual PAGE [OLD=NEW...]")
	pairs := []string{"sudo ", ""}
	for _, pair := range args[1:] {
		old, replacement, _ := strings.Cut(pair, "=")
		pairs = append(pairs, old, replacement)
	}
	for _, block := range commentedBlock.FindAllStringSubmatch(ts.ReadFile(args[0]), -1) {
		name := strings.NewReplacer(" ", "-", "'", "", ",", "").Replace(strings.ToLower(cmp.Or(block[1], "unnamed"))) + ".sh"
		ts.Check(os.WriteFile(ts.MkAbs(name), []byte(strings.NewReplacer(pairs...).Replace(block[2])), 0o644))
		fmt.Fprintln(ts.Stdout(), name)
	}
})
