package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/internal/config"
)

func (a *app) userCommand() *cobra.Command {
	request := &v1.AddUserRequest{}
	add := &cobra.Command{
		Use:     "add NAME",
		Short:   "Add a user, and print their client configuration",
		Long:    "Add a user, and print their client configuration. It holds their token, which is never shown again.",
		Example: "  (umask 077; bobbin user add ana > ana.yaml)\n  BOBBIN_CONFIG=ana.yaml bobbin jobs",
		Args:    takes("NAME"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			request.Name = args[0]
			response, err := a.client.Users.AddUser(ctx, request)
			if err != nil {
				return err
			}
			return a.printConfig(response.GetToken())
		}),
	}
	add.Flags().BoolVar(&request.Admin, "admin", false, "make them an administrator")
	add.Flags().Uint32Var(&request.Uid, "uid", 0, "run their tasks as this `UID` of the nodes (default: a new one from the reserved range)")

	list := a.withFormat(&cobra.Command{
		Use:     "ls",
		Aliases: []string{"list"},
		Short:   "List the users",
		Example: "  bobbin user ls",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			response, err := a.client.Users.ListUsers(ctx, &v1.ListUsersRequest{})
			if err != nil {
				return err
			}
			return printList(a, response.GetUsers(), newTable("USER", "UID", "ADMIN", "GRANTS"), func(u *v1.User) []any {
				return []any{u.GetName(), u.GetUid(), u.GetAdmin(), strings.Join(u.GetGrants(), ",")}
			})
		}),
	})
	return group("user", "Manage the cluster's users", "  bobbin user ls", add, list,
		a.grantCommand(), a.revokeCommand(), a.userTokenCommand(), a.removeUserCommand())
}

func (a *app) printConfig(token string) error {
	theirs := a.config
	theirs.Token = token
	_, err := a.console.stdout.Write(config.MarshalClient(theirs))
	return err
}

const grantsHelp = "A GRANT is root, host-network, pool:NAME, or admin, which holds all others."

func (a *app) grantCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "grant NAME GRANT...",
		Short:   "Let a user do more",
		Long:    "Let a user do more. " + grantsHelp,
		Example: "  bobbin user grant ana host-network pool:research",
		Args:    cobra.MinimumNArgs(2),
		RunE: a.online(func(ctx context.Context, args []string) error {
			_, err := a.client.Users.ChangeGrants(ctx, &v1.ChangeGrantsRequest{Name: args[0], Grant: args[1:]})
			return err
		}),
	}
}

func (a *app) revokeCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "revoke NAME [GRANT...]",
		Short:   "Take grants from a user or, with none named, their token",
		Long:    "Take grants from a user or, with none named, their token. Their jobs go on. " + grantsHelp,
		Example: "  bobbin user revoke ana host-network\n  bobbin user revoke ana",
		Args:    cobra.MinimumNArgs(1),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if len(args) > 1 {
				_, err := a.client.Users.ChangeGrants(ctx, &v1.ChangeGrantsRequest{Name: args[0], Revoke: args[1:]})
				return err
			}
			if _, err := a.client.Users.RevokeToken(ctx, &v1.RevokeTokenRequest{Name: args[0]}); err != nil {
				return err
			}
			a.console.say("the token of %s is revoked; `bobbin user token %[1]s` makes a new one", args[0])
			return nil
		}),
	}
}

func (a *app) userTokenCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "token NAME",
		Short:   "Replace a user's token, and print their new client configuration",
		Example: "  (umask 077; bobbin user token ana > ana.yaml)",
		Args:    takes("NAME"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			response, err := a.client.Users.RevokeToken(ctx, &v1.RevokeTokenRequest{Name: args[0], Replace: true})
			if err != nil {
				return err
			}
			return a.printConfig(response.GetToken())
		}),
	}
}

func (a *app) removeUserCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "remove NAME",
		Aliases: []string{"rm"},
		Short:   "Remove a user",
		Long:    "Remove a user: cancel their jobs and delete their credentials. The name is never given out again.",
		Example: "  bobbin user remove ana",
		Args:    takes("NAME"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			_, err := a.client.Users.RemoveUser(ctx, &v1.RemoveUserRequest{Name: args[0]})
			return err
		}),
	}
}
