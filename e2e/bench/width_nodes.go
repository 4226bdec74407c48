package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"

	"github.com/bobbin-run/bobbin/e2e/harness"
)

// filesRecipe takes a number of text files, and makes a tree of them, that tree in each form, and one larger file.
const filesRecipe = `mkdir "$1"; cd "$1"; head -c $((%[1]d * 20000)) /dev/urandom >file; mkdir tree
for d in $(seq $((%[1]d / 10))); do mkdir -p tree/$((d / 10)); done
head -c $((%[1]d * 3000)) file | base64 >text
awk '(NR - 1) %% 53 == 0 { close(to); i++; to = "tree/" int(i / 100) "/" i ".txt" } { print >to }' text
tar -C tree -cf tree.tar .; gzip -1 text; gzip -1k tree.tar; zstd -q tree.tar; xz -0k -T0 tree.tar; bzip2 -k tree.tar; (cd tree; zip -1qr ../tree.zip .)
export GIT_CONFIG_GLOBAL=/dev/null GIT_DIR=repo.git; git init -q --bare; git --work-tree=tree add .
git --work-tree=tree -c gc.auto=0 -c user.name=bench -c user.email=bench@example.org commit -qm files; git gc -q; cd ..`

// fetch is a row for one cold task.
func fetch(work, flags string) probe {
	return probe{work: work, script: "bobbin run " + flags + " -- true"}
}

func untar(work, file, flag string) probe {
	return fetch(work, "--archive $HTTP/"+file).beside("tar -x"+flag, "tar -x"+flag+" -f $FILES/"+file)
}

func publish(work, to string) probe {
	return probe{work: work, before: `echo "{resources: [{name: t, source: $HTTP/tree.tar, type: archive}], command: cp -r t out, publish: '` + to + `'}" >job.yaml`,
		script: "bobbin submit job.yaml --wait"}.beside("cp -r", "cp -r $FILES/tree .; sync -f .")
}

const filesUnit = "files of 4 KB, or times 20 KB in one"

var sourceSweep = sweep{
	name: "sources", unit: filesUnit, usual: 1000, quick: 20, start: (*ground).serveSources,
	prepare: `cp -r $FILES/file $FILES/tree shared; chmod -R a+rX shared`,
	probes: []probe{
		fetch("an HTTP file", "--file $HTTP/file").beside("curl", curl+"-O $HTTP/file"),
		fetch("an S3 object", "--file s3://bench/file").beside("curl", curl+"-O $S3/bench/file"),
		fetch("an S3 prefix", "--file s3://bench/tree/").beside("curl --parallel",
			`(cd $FILES; find tree -type f -printf "url $S3/bench/%p\n") | `+curl+`--parallel --remote-name-all -K -`),
		fetch("git", "--file git::$GIT/repo.git").beside("git clone", "git clone -q --depth 1 $GIT/repo.git"),
		fetch("a `file://` file", "--file file://$SHARED/file").beside("cp", "cp $SHARED/file ."),
		fetch("a `file://` directory", "--file file://$SHARED/tree").beside("cp -r", "cp -r $SHARED/tree ."),
		fetch("the submitter's file", "--file $FILES/file").beside("cp, sync", "cp $FILES/file .; sync file"),
		fetch("the submitter's directory", "--file $FILES/tree").beside("cp -r", "cp -r $FILES/tree ."),
		fetch("the submitter's files, a tenth of them, each a resource", `$(find $FILES/tree -name '*0.txt' -printf '--file %p ')`),
		publish("publishing to `file://`", "file://$SHARED/published"),
		publish("publishing to S3", "s3://bench/published/"),
		command("bobbin output last tree").as("`bobbin output` of one task").beside("tar -x", "tar -xf $FILES/tree.tar"),
		call("stream", "BlobService/WriteBlob", `{"data": "$(head -c $((N * 50)) $FILES/file | base64 -w0)"}`),
		call("api", "BlobService/HasBlob", `{"sha256": "$(<digest)"}`).after(`sha256sum <$FILES/file | head -c 64 >digest`),
		call("stream", "BlobService/ReadBlob", `{"sha256": "$(<digest)"}`).as("`BlobService/ReadBlob`, in JSON"),
		command(`bobbin run -- sh -c "yes a line of a log | head -c $((N * 20000))"`).as("`bobbin run`, with a long log"),
		command("bobbin logs last --label").as("`bobbin logs --label`, of a long log"),
	},
}

var archiveSweep = sweep{
	name: "archives", unit: "files of 4 KB", usual: 1000, quick: 20, start: (*ground).startCold,
	probes: []probe{
		untar("tar", "tree.tar", ""),
		untar("tar.gz", "tree.tar.gz", "z"),
		untar("tar.zst", "tree.tar.zst", " --zstd"),
		untar("tar.xz", "tree.tar.xz", "J"),
		untar("tar.bz2", "tree.tar.bz2", "j"),
		fetch("zip", "--archive $HTTP/tree.zip").beside("unzip", "unzip -q $FILES/tree.zip"),
		fetch("a tenth of a tar.gz, by a pattern", `--archive "$HTTP/tree.tar.gz#t,pattern=.*0[.]txt"`).
			beside("tar -xz --wildcards", `tar -xzf $FILES/tree.tar.gz --wildcards '*0.txt'`),
		fetch("a lone compressed file", "--archive $HTTP/text.gz").beside("gzip -d", "gzip -dc $FILES/text.gz >text"),
	},
}

var imageSweep = sweep{
	name: "images", unit: "files of 4 KB", usual: 500, quick: 20, start: (*ground).serveImages,
	probes: []probe{
		fetch("no image", ""),
		fetch("an image from a registry", "--image $REGISTRY/box").beside("tar -xz", "tar -xzf $FILES/tree.tar.gz"),
		fetch("an image from `docker save`", "--image archive:file://$SHARED/saved.tar"),
		fetch("an image from an OCI archive", "--image archive:file://$SHARED/oci.tar"),
	},
}

var cacheSweep = sweep{
	name: "cache", unit: "files in one entry, and a tenth as many entries", usual: 500, quick: 20, start: (*ground).startWithFiles,
	prepare: `echo --archive $HTTP/tree.tar $(find $FILES/tree -name '*0.txt' -printf "--file $HTTP/tree/%P ") >flags`,
	probes: []probe{
		command("bobbin cache warm $(<flags)"),
		fetch("a task that finds them all cached", "$(<flags)"),
		command("bobbin cache ls"),
		command("bobbin cache show tree.tar"),
		command("bobbin cache verify").beside("sha256sum", "find $FILES/tree -type f -exec sha256sum {} +"),
		call("stream", "NodeService/ListCache", ""),
		call("stream", "NodeService/VerifyCache", ""),
		// `bobbin dev` would pause before it restarts an agent that has only just started.
		{work: "`bobbin agent`, after a crash, to a task's result", before: "sleep 1", do: (*ground).restartAgent},
		call("stream", "NodeService/EvictCache", `{"match": ["tree.tar"]}`),
		command("bobbin cache evict --all"),
	},
}

const twoStages = `cat >stages.yaml <<EOF
stages:
  - {name: m, tasks: $N, reuse: true, command: 'echo \$BOBBIN_TASK_ID >out/name'}
  - {name: r, inputs: [{stage: m}], command: '[ \$(cat in/m/*/name | wc -l) = $N ]'}
EOF`

// resultSweep grows a job whose tasks each leave a log and a file.
var resultSweep = sweep{
	name: "results", unit: "tasks with `reuse`", usual: 200, quick: 10, start: (*ground).serveBucket, prepare: twoStages,
	probes: []probe{
		command(`bobbin run --reuse --tasks $N -- sh -c 'echo $BOBBIN_TASK_ID | tee out/name'`).as("`bobbin run`, with a log and an output from each"),
		command("bobbin logs last"),
		command("bobbin output last out").beside("cp -r", "cp -r ../out ."),
		backupProbe,
		restoreProbe,
		command("bobbin delete last").beside("rm -r", "rm -r ../restored"),
		fetch("a file of the submitter's for each task", "--tasks $((N / 10)) --file './out/m/{index}/name'"),
		command("bobbin submit stages.yaml --wait").as("a stage's input"),
		publishEach("publishing to `file://`", "file://$SHARED/published"),
		publishEach("publishing to S3", "s3://bench/published/"),
	},
}

func publishEach(work, to string) probe {
	return command("bobbin submit job.yaml --wait").as(work).
		after(`echo "{tasks: $N, reuse: true, command: echo \$BOBBIN_TASK_ID >out/name, publish: '` + to + `'}" >job.yaml`)
}

var networkSweep = sweep{
	name: "networks", unit: "tasks", usual: 5, quick: 1, start: (*ground).startApart,
	prepare: "bobbin run --network bridge -- true",
	probes: []probe{
		command("bobbin run --tasks $N --network none -- true"),
		command("bobbin run --tasks $N --network host -- true"),
		command("bobbin run --tasks $N --network bridge -- true"),
		{work: "`bobbin dev`, with a node for every five tasks", do: func(g *ground) error {
			_, err := g.startCluster(fmt.Sprint("--nodes=", (g.n+4)/5))
			return err
		}},
	},
}

func (g *ground) shared() string { return filepath.Join(g.dir, "shared") }

func (g *ground) files() string { return filepath.Join(g.inputs.dir, fmt.Sprint("files-", g.n)) }

// startNode starts a cluster, and runs its first container, which makes the root that all others use.
func (g *ground) startNode() (err error) {
	g.export("SHARED", g.shared())
	if err := g.sh("mkdir -m 777 shared"); err != nil {
		return err
	}
	if g.cluster, err = g.startCluster("--file-root=" + g.shared()); err != nil {
		return err
	}
	g.reset = g.cluster.awaitIdle
	return cmp.Or(g.watchDaemons(&g.cluster.Site), g.aim(g.cluster.Config()), g.cluster.job("--", "true")())
}

func (g *ground) watchDaemons(site *harness.Site) error {
	g.daemons = nil
	g.export("MANAGER", filepath.Join(site.Dir, "manager"))
	for _, daemon := range []string{"manager", "node-1", "containerd"} {
		pid, err := site.Pid(daemon)
		if err != nil {
			return err
		}
		g.daemons = append(g.daemons, pid)
	}
	return nil
}

func (g *ground) restartAgent() error {
	_, err := g.cluster.timeRestart("--quiet")
	return cmp.Or(err, g.watchDaemons(&g.cluster.Site))
}

func (g *ground) startWithFiles() error {
	input := filepath.Base(g.files())
	g.export("FILES", g.files())
	g.export("HTTP", g.origin.fast+input)
	if err := g.inputs.read(g.ctx, input); err != nil {
		return err
	}
	return g.startNode()
}

// startCold has the cache emptied before each probe.
func (g *ground) startCold() error {
	err := g.startWithFiles()
	g.reset = g.cluster.evict
	return err
}

// startApart keeps the bridge and its rules out of this host's network. The client follows the cluster there.
func (g *ground) startApart() error {
	home, err := filepath.EvalSymlinks(g.dir)
	if err != nil {
		return err
	}
	dir := filepath.Join(home, "apart")
	c, err := harness.Start(harness.Options{Bin: g.bin, Dir: dir, Command: []string{
		"unshare", "--net", "sh", "-ec", `ip link set lo up; exec "$0" dev --dir "$1"`, filepath.Join(g.bin, "bobbin"), dir,
	}})
	if err != nil {
		return err
	}
	g.atEnd(func() error { return errors.Join(c.Stop(), c.CheckStopped()) })
	g.preamble += `bobbin() { nsenter --net --target "$(<$MANAGER/pid)" bobbin "$@"; }` + "\n"
	return cmp.Or(g.watchDaemons(&c.Site), g.aim(c.Config()))
}

// serve exports a server's URL under a name, and returns it.
func (g *ground) serve(variable string, handler http.Handler) string {
	server := httptest.NewServer(handler)
	g.atEnd(func() error { server.Close(); return nil })
	g.export(variable, server.URL)
	return server.URL
}

func (g *ground) addBucket() (*s3mem.Backend, error) {
	store := s3mem.New()
	g.serve("S3", gofakes3.New(store).Server())
	return store, cmp.Or(store.CreateBucket("bench"), g.sh(
		`printf 'AWS_ACCESS_KEY_ID=id\nAWS_SECRET_ACCESS_KEY=key\nAWS_ENDPOINT_URL=%s\n' $S3 | bobbin credential set s3 --type s3 --for s3://bench/`))
}

func (g *ground) serveBucket() error {
	if err := g.startNode(); err != nil {
		return err
	}
	_, err := g.addBucket()
	return err
}

func (g *ground) serveSources() error {
	git, err := exec.LookPath("git")
	if err := cmp.Or(err, g.startCold()); err != nil {
		return err
	}
	// The kept inputs belong to the checkout's owner.
	trust := []string{"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=safe.directory", "GIT_CONFIG_VALUE_0=*"}
	g.serve("GIT", &cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: append(trust, "GIT_PROJECT_ROOT="+g.files(), "GIT_HTTP_EXPORT_ALL=1")})
	store, err := g.addBucket()
	if err != nil {
		return err
	}
	files, modified := os.DirFS(g.files()), time.Now().Add(-time.Hour).UTC().Format(http.TimeFormat)
	return fs.WalkDir(files, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || path != "file" && !strings.HasPrefix(path, "tree/") {
			return err
		}
		data, err := fs.ReadFile(files, path)
		if err == nil {
			_, err = store.PutObject("bench", path, map[string]string{"Last-Modified": modified}, strings.NewReader(string(data)), int64(len(data)), nil)
		}
		return err
	})
}

// serveImages makes three images that share no layer.
func (g *ground) serveImages() error {
	if err := g.startCold(); err != nil {
		return err
	}
	host := strings.TrimPrefix(g.serve("REGISTRY", registry.New(registry.Logger(log.New(io.Discard, "", 0)))), "http://")
	g.export("REGISTRY", host)
	err := g.sh(`mkdir bin; cp "$(command -v busybox)" bin; ln -s busybox bin/true
		for kind in pushed saved oci; do touch bin/$kind; tar -cf - bin -C $FILES tree | gzip -1 >$kind.layer; done`)
	for _, kind := range []string{"pushed", "saved", "oci"} {
		err = cmp.Or(err, writeImage(filepath.Join(g.shared(), kind+".tar"), filepath.Join(g.dir, kind+".layer")))
	}
	pushed, pushedErr := tarball.ImageFromPath(filepath.Join(g.shared(), "pushed.tar"), nil)
	oci, ociErr := tarball.ImageFromPath(filepath.Join(g.shared(), "oci.tar"), nil)
	reference, nameErr := name.ParseReference(host + "/box")
	dir, layoutErr := layout.Write(filepath.Join(g.dir, "oci"), empty.Index)
	if err := cmp.Or(err, pushedErr, ociErr, nameErr, layoutErr); err != nil {
		return err
	}
	return cmp.Or(remote.Write(reference, pushed), dir.AppendImage(oci), g.sh("tar -C oci -cf shared/oci.tar .; chmod a+r shared/*"))
}
