// Follow a link to another page inside the running session, which is quicker than loading it anew.
if (!window.flopledgerLinks) {
  window.flopledgerLinks = true;
  document.addEventListener("click", (click) => {
    const link = click.target.closest(".fl-page a[href]");
    if (!link || click.button || click.metaKey || click.ctrlKey || click.shiftKey) return;
    click.preventDefault();
    history.pushState({}, "", link.href);
    window.dispatchEvent(new PopStateEvent("popstate"));
    document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
  });
  document.addEventListener("click", (click) => {
    const button = click.target.closest(".fl-copyable button");
    if (!button) return;
    // navigator.clipboard is absent over plain HTTP.
    getSelection().selectAllChildren(button.previousElementSibling);
    if (!document.execCommand("copy")) return;
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}
