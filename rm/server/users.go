package server

import (
	"cmp"
	"context"

	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/rm"
)

type userService struct{ *manager }

func (s userService) WhoAmI(ctx context.Context, _ *v1.WhoAmIRequest) (*v1.WhoAmIResponse, error) {
	return &v1.WhoAmIResponse{User: callerOf(ctx).User}, nil
}

func (s userService) AddUser(_ context.Context, request *v1.AddUserRequest) (*v1.AddUserResponse, error) {
	user, token, err := s.auth.AddUser(request.Name, request.Admin, request.Uid)
	return &v1.AddUserResponse{User: user, Token: token}, err
}

func (s userService) ListUsers(context.Context, *v1.ListUsersRequest) (*v1.ListUsersResponse, error) {
	return &v1.ListUsersResponse{Users: s.auth.Users()}, nil
}

func (s userService) ChangeGrants(_ context.Context, request *v1.ChangeGrantsRequest) (*v1.ChangeGrantsResponse, error) {
	user, err := s.auth.ChangeGrants(request.Name, request.Grant, request.Revoke)
	return &v1.ChangeGrantsResponse{User: user}, err
}

func (s userService) RevokeToken(_ context.Context, request *v1.RevokeTokenRequest) (*v1.RevokeTokenResponse, error) {
	token, err := s.auth.RevokeToken(request.Name, request.Replace)
	return &v1.RevokeTokenResponse{Token: token}, err
}

func (s userService) RemoveUser(ctx context.Context, request *v1.RemoveUserRequest) (*v1.RemoveUserResponse, error) {
	err := s.auth.RemoveUser(request.Name)
	// Also when they were removed before: a crash may have come between the two steps.
	return &v1.RemoveUserResponse{}, cmp.Or(s.cancelIfRemoved(request.Name, callerOf(ctx).User.Name), err)
}

// cancelIfRemoved also follows whatever starts a job, since its user may have been removed after the job was checked.
func (m *manager) cancelIfRemoved(user, by string) (err error) {
	if _, gone := m.auth.User(user); gone != nil {
		_, err = m.ask(rm.CancelAll{User: user, By: by})
	}
	return err
}

func (s userService) SetCredential(ctx context.Context, request *v1.SetCredentialRequest) (*v1.SetCredentialResponse, error) {
	return &v1.SetCredentialResponse{}, s.auth.SetCredential(callerOf(ctx).User.Name, request.Credential)
}

func (s userService) ListCredentials(ctx context.Context, _ *v1.ListCredentialsRequest) (*v1.ListCredentialsResponse, error) {
	credentials, err := s.auth.Credentials(callerOf(ctx).User.Name)
	return &v1.ListCredentialsResponse{Credentials: credentials}, err
}

func (s userService) RemoveCredential(ctx context.Context, request *v1.RemoveCredentialRequest) (*v1.RemoveCredentialResponse, error) {
	return &v1.RemoveCredentialResponse{}, s.auth.RemoveCredential(callerOf(ctx).User.Name, request.Name)
}
