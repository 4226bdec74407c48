package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/bobbin-run/bobbin/api/client"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/e2e/harness"
	"github.com/bobbin-run/bobbin/internal/config"
)

// cluster is a dev cluster that runs until its case ends, and fails the case if it leaves anything behind.
type cluster struct {
	*harness.Cluster
	ctx     context.Context
	manager *client.Client
}

// startCluster takes flags of `bobbin dev`.
func (b *bench) startCluster(flags ...string) (*cluster, error) {
	return b.startClusterWith(nil, flags...)
}

// startClusterWith gives the daemons variables, as K=V.
func (b *bench) startClusterWith(env []string, flags ...string) (*cluster, error) {
	options := harness.Options{Bin: b.bin, Args: flags, Env: env}
	dir, err := os.MkdirTemp(b.dir, "cluster")
	if err != nil {
		return nil, err
	}
	if options.Dir, err = filepath.EvalSymlinks(dir); err != nil {
		return nil, err
	}
	c := &cluster{ctx: b.ctx}
	if c.Cluster, err = harness.Start(options); err != nil {
		return nil, err
	}
	b.atEnd(func() error { return errors.Join(c.Stop(), c.CheckStopped()) })
	admin, err := config.ReadClient(c.Config())
	if err != nil {
		return nil, err
	}
	if c.manager, err = client.New(admin); err != nil {
		return nil, err
	}
	b.atEnd(func() error { c.manager.Close(); return nil })
	return c, nil
}

// prepare has an input at hand, and starts a cluster.
func (b *bench) prepare(input string, flags ...string) (*cluster, error) {
	if err := b.inputs.read(b.ctx, input); err != nil {
		return nil, err
	}
	return b.startCluster(flags...)
}

func (c *cluster) bobbin(args ...string) (string, error) { return c.Run(c.ctx, args...) }

// job returns a function that calls `bobbin run`.
func (c *cluster) job(args ...string) func() error {
	return func() error {
		_, err := c.bobbin(append([]string{"run"}, args...)...)
		return err
	}
}

// awaitIdle returns once the nodes have removed the last job's containers, which its result does not wait for.
func (c *cluster) awaitIdle() error {
	return await(c.ctx, "the last job's cleanup", func() (bool, error) {
		page, err := c.manager.Jobs.ListJobs(c.ctx, &v1.ListJobsRequest{PageSize: 1})
		return err == nil && (len(page.Jobs) == 0 || page.Jobs[0].State == page.Jobs[0].Outcome), err
	})
}

// evict empties the cache, and waits for its trash to go.
func (c *cluster) evict() error {
	if err := c.awaitIdle(); err != nil {
		return err
	}
	_, err := c.bobbin("cache", "evict", "--all")
	return cmp.Or(err, await(c.ctx, "the cache to be empty", func() (bool, error) {
		trash, err := os.ReadDir(filepath.Join(c.Dir, "node-1", "cache", "trash"))
		return len(trash) == 0, err
	}))
}
