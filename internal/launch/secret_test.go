package launch

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/weftccl/weft/internal/testing/testrank"
)

// newHome gives the test an empty home and temporary folder, and returns the secret's path.
func newHome(t *testing.T) string {
	home, temp := t.TempDir(), t.TempDir()
	t.Setenv("HOME", home)
	t.Setenv("TMPDIR", temp)
	return filepath.Join(home, ".weft", "token")
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestRanksRaceForOneSecret(t *testing.T) {
	path := newHome(t)
	secrets := make([]string, 32)
	testrank.Each(len(secrets), func(rank int) {
		secret, source, err := UserSecret()
		if err != nil || source != path {
			t.Errorf("from %q: %v", source, err)
		}
		secrets[rank] = secret
	})
	if distinct := slices.Compact(secrets); len(distinct) != 1 || len(distinct[0]) < 26 {
		t.Errorf("got %q, want one long secret", distinct)
	}
	files, _ := os.ReadDir(filepath.Dir(path))
	if info, err := os.Stat(path); err != nil || info.Mode() != 0o600 || len(files) != 1 {
		t.Errorf("left %v: %v, %v", files, info, err)
	}
	newHome(t)
	if other, _, _ := UserSecret(); other == secrets[0] {
		t.Error("two homes have the same secret")
	}
}

func TestSecretAsPeopleSaveIt(t *testing.T) {
	path := newHome(t)
	must(t, makeFolder(filepath.Dir(path)))
	for _, text := range []string{"ab", "ab\n", " ab \r\n\r\n", `"ab"`, "\ufeffab\n", "\xff\xfea\x00b\x00\n\x00"} {
		must(t, os.WriteFile(path, []byte(text), 0o600))
		if got, _, err := UserSecret(); got != "ab" || err != nil {
			t.Errorf("%q gave %q, %v", text, got, err)
		}
	}
}

func TestSecretIsRefused(t *testing.T) {
	for want, spoil := range map[string]func(path string) error{
		"open to other users (mode 0640)": func(path string) error { return os.Chmod(path, 0o640) },
		"open to other users (mode 0602)": func(path string) error { return os.Chmod(path, 0o602) },
		"empty":                           func(path string) error { return os.WriteFile(path, []byte("\n"), 0o600) },
		"not a plain file":                func(path string) error { _ = os.Remove(path); return syscall.Mkfifo(path, 0o600) },
	} {
		path := newHome(t)
		_, _, err := UserSecret()
		must(t, err)
		must(t, spoil(path))
		if _, _, err := UserSecret(); err == nil || !strings.Contains(err.Error(), path+" is "+want) || !strings.Contains(err.Error(), "WEFT_TOKEN") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSecretWithoutAHome(t *testing.T) {
	newHome(t)
	dir := filepath.Join(os.TempDir(), fmt.Sprint("weft-", os.Geteuid()))
	var secrets []string
	for _, home := range []string{"", "/no/such/home", os.DevNull} {
		t.Setenv("HOME", home)
		secret, source, err := UserSecret()
		if err != nil || !strings.HasPrefix(source, dir+"/token (cannot keep a secret") {
			t.Errorf("HOME=%s: from %q: %v", home, source, err)
		}
		secrets = append(secrets, secret)
	}
	if len(slices.Compact(secrets)) != 1 {
		t.Errorf("the secret changed: %q", secrets)
	}
	must(t, os.Chmod(dir, 0o777))
	if _, _, err := UserSecret(); err == nil || !strings.Contains(err.Error(), "private folder") || !strings.Contains(err.Error(), "WEFT_TOKEN") {
		t.Errorf("a folder open to all gave %v", err)
	}
}
