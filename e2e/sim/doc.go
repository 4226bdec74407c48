// Package sim runs the real cores of the manager and the agents in a simulated world, and checks the
// guarantees while that world fails. Time, streams, stores, disks, sources, workers and the runtime
// are models of what the daemons do with the cores' outputs. It stores nothing: a seed decides everything.
//
//	go test ./e2e/sim                                # 500 seeds
//	go test ./e2e/sim -v -run Seeds -seeds 100000    # on all cores, with a summary
//	go test ./e2e/sim -run Seeds -seed 42            # one seed, with its trace
//	go test ./e2e/sim -v -run Sabotage -sabotage     # break each guarantee, and see it caught
package sim
