package cli

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"

	"connectrpc.com/connect/v2"
	"github.com/spf13/cobra"

	"github.com/bobbin-run/bobbin/api/failure"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/internal/config"
	"github.com/bobbin-run/bobbin/internal/doctor"
	"github.com/bobbin-run/bobbin/internal/present"
)

const newLogin = "get a new configuration from the administrator, and run `bobbin login FILE`"

// checkup is what doctor found. Host is empty where there is only the client.
type checkup struct {
	OK      bool             `json:"ok"`
	Host    []doctor.Finding `json:"host"`
	Cluster []doctor.Finding `json:"cluster"`
}

func (a *app) doctorCommand() *cobra.Command {
	var clientOnly bool
	cmd := &cobra.Command{
		Use:   "doctor [flags] [-- AGENT_FLAG...]",
		Short: "Check this host and the cluster, and name the fix for what is wrong",
		Long: "Check the configuration, the manager, its certificate, your token and the nodes. Where the daemons are\n" +
			"installed, also check containerd, cgroups, overlayfs, loop devices, disks, git, CNI and the agent,\n" +
			"as an agent with the flags after -- would see them, or else one with /etc/bobbin/agent.yaml.\n" +
			"It exits with 1 if a check failed, and with 0 if there are only warnings.",
		Example: "  bobbin doctor --client\n  sudo bobbin doctor -- --config-file agent.yaml",
		Args: func(cmd *cobra.Command, args []string) error {
			if cmd.ArgsLenAtDash() == 0 {
				return nil
			}
			return takes()(cmd, args)
		},
		RunE: a.do(func(ctx context.Context, agentFlags []string) (err error) {
			found := checkup{Host: []doctor.Finding{}}
			if !clientOnly {
				if found.Host, err = checkHost(ctx, agentFlags); err != nil {
					return err
				}
			}
			found.Cluster = a.checkCluster(ctx, len(found.Host) > 0)
			found.OK = !slices.ContainsFunc(slices.Concat(found.Host, found.Cluster), func(f doctor.Finding) bool { return f.Status == doctor.Failed })
			if err := cmp.Or(ctx.Err(), a.printCheckup(found)); err != nil || found.OK {
				return err
			}
			return &exitError{code: failure.ExitFailed}
		}),
	}
	cmd.Flags().BoolVar(&clientOnly, "client", false, "leave out this host: it is not meant to run tasks")
	return a.withFormat(cmd)
}

// checkHost finds nothing where there is only the client.
func checkHost(ctx context.Context, agentFlags []string) (findings []doctor.Finding, _ error) {
	path, err := config.Sibling(daemonProgram)
	if err != nil && len(agentFlags) > 0 {
		return nil, usagef("only a Linux host with the daemons has an agent to check: %v", err)
	} else if err != nil {
		return []doctor.Finding{}, nil
	}
	output, err := exec.CommandContext(ctx, path, append([]string{"doctor"}, agentFlags...)...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == failure.ExitUsage {
		return nil, usagef("%s", bytes.TrimSpace(bytes.TrimPrefix(exit.Stderr, []byte(prefix))))
	}
	if err = cmp.Or(err, json.Unmarshal(output, &findings)); err != nil {
		return nil, fmt.Errorf("%s could not check this host: %w", path, err)
	}
	return findings, nil
}

// checkCluster stops at the first check that the later ones need. A node has no use for a client's configuration.
func (a *app) checkCluster(ctx context.Context, hasDaemons bool) []doctor.Finding {
	const check doctor.Check = "configuration"
	path, _ := config.ClientPath() // LoadClient reports it
	var err error
	switch a.config, err = config.LoadClient(); {
	case errors.Is(err, config.ErrNoCluster) && hasDaemons:
		return []doctor.Finding{check.Warn("there is no "+path, "to submit jobs from here, run `sudo bobbin dev` or `bobbin login FILE`")}
	case errors.Is(err, config.ErrNoCluster):
		return []doctor.Finding{check.Fail("there is no "+path, newLogin)}
	case err != nil:
		return []doctor.Finding{check.Fail(err.Error(), newLogin)}
	}
	findings := []doctor.Finding{check.Pass("%s", path)}
	if info, err := os.Stat(path); err == nil && runtime.GOOS != "windows" && info.Mode().Perm()&0o077 != 0 {
		findings[0] = check.Warn("others can read the token in "+path, "run `chmod 600 "+path+"`")
	}
	managers, reached := doctor.Managers(ctx, a.config, newLogin)
	if findings = append(findings, managers...); !reached || a.dial() != nil {
		return findings
	}
	ctx, cancel := context.WithTimeout(ctx, doctor.Patience)
	defer cancel()
	if findings = append(findings, a.checkToken(ctx)); findings[len(findings)-1].Status == doctor.Failed {
		return findings
	}
	return append(findings, a.checkNodes(ctx)...)
}

func (a *app) checkToken(ctx context.Context) doctor.Finding {
	const check doctor.Check = "token"
	me, err := a.client.Users.WhoAmI(ctx, &v1.WhoAmIRequest{})
	switch {
	case connect.CodeOf(err) == connect.CodeUnauthenticated:
		return check.Fail("the manager does not accept it", newLogin)
	case err != nil:
		return check.Fail(a.classify(context.Background(), err).message, "see the manager's log")
	}
	return check.Pass("accepted for %s", me.GetUser().GetName())
}

var nodeFixes = map[v1.Node_State]string{
	v1.Node_UNHEALTHY:    "run `sudo bobbin doctor` on it",
	v1.Node_DISCONNECTED: "run `sudo bobbin doctor` on it",
	v1.Node_LOST:         "start its agent, or run `bobbin node remove NAME`",
	v1.Node_DRAINING:     "run `bobbin node resume NAME` when it should work again",
}

func (a *app) checkNodes(ctx context.Context) []doctor.Finding {
	const check doctor.Check = "nodes"
	nodes, err := a.client.AllNodes(ctx)
	if err != nil {
		return []doctor.Finding{check.Fail(a.classify(context.Background(), err).message, "see the manager's log")}
	}
	total := len(nodes)
	nodes = slices.DeleteFunc(nodes, func(node *v1.Node) bool { return node.GetState() == v1.Node_READY })
	findings := []doctor.Finding{check.Pass("%d of %d READY", total-len(nodes), total)}
	if total == 0 {
		findings[0] = check.Fail("the cluster has none", "on each host, start the agent with --join and the output of `bobbin node token`")
	} else if total == len(nodes) {
		findings[0] = check.Fail(fmt.Sprintf("0 of %d READY", total), "mend those below; `bobbin nodes` lists them all")
	}
	for _, node := range nodes[:min(len(nodes), maxListed)] {
		detail := strings.TrimSuffix(fmt.Sprintf("%s is %s: %s", node.GetName(), node.GetState(), node.GetProblem()), ": ")
		findings = append(findings, check.Warn(detail, strings.ReplaceAll(nodeFixes[node.GetState()], "NAME", node.GetName())))
	}
	return findings
}

func (a *app) printCheckup(found checkup) error {
	if a.json {
		return a.printValue(found)
	}
	var out bytes.Buffer
	a.printFindings(&out, "This host", found.Host)
	a.printFindings(&out, "The cluster", found.Cluster)
	_, err := out.WriteTo(a.console.stdout)
	return err
}

func (a *app) printFindings(out *bytes.Buffer, title string, findings []doctor.Finding) {
	if len(findings) > 0 {
		fmt.Fprintf(out, "%s:\n", title)
	}
	colors := map[doctor.Status]string{doctor.OK: green, doctor.Warning: yellow, doctor.Failed: red}
	for _, f := range findings {
		status := a.console.paint(a.console.stdoutShown, colors[f.Status], fmt.Sprintf("%-7s", f.Status))
		fmt.Fprintf(out, "  %s  %-13s  %s\n", status, f.Check, present.Printable(f.Detail))
		if f.Fix != "" {
			fmt.Fprintf(out, "%24s  fix: %s\n", "", present.Printable(f.Fix))
		}
	}
}
