package cli

import (
	"context"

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
			theirs := a.config
			theirs.Token = response.GetToken()
			_, err = a.console.stdout.Write(config.MarshalClient(theirs))
			return err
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
			return printList(a, response.GetUsers(), newTable("USER", "UID", "ADMIN"), func(u *v1.User) []any {
				return []any{u.GetName(), u.GetUid(), u.GetAdmin()}
			})
		}),
	})
	return group("user", "Manage the cluster's users", "  bobbin user ls", add, list)
}
